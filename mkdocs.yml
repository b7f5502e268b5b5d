site_name: geobis
theme: readthedocs
nav:
  - index.md
  - transformer.md
  - recurrent.md
  - certified.md
  - fine-tuning.md
  - embeddings.md
  - noise-free.md
  - options.md
  - designs.md
  - training-stacks.md
  - migrating.md
  - performance.md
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
