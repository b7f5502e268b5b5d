site_name: geobis
theme: readthedocs
nav:
  - index.md
  - transformer.md
  - recurrent.md
  - certified.md
  - fine-tuning.md
  - quantisation.md
  - embeddings.md
  - covariances.md
  - noise-free.md
  - options.md
  - designs.md
  - training-stacks.md
  - migrating.md
  - Performance:
      - performance.md
      - performance/transformers.md
      - performance/suite.md
      - performance/steps.md
      - performance/races.md
      - performance/fine-tuning.md
      - performance/rotations.md
      - performance/solvers.md
      - performance/designs.md
  - mathematics.md
  - command-line.md
  - experiments.md
  - api.md
  - contributing.md
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_source: false
            merge_init_into_class: true
