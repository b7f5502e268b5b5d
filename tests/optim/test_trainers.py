"""Lightning and the Hugging Face Trainer: a resumed run ends as the uninterrupted one."""

import pytest
import torch

import geobis
from tests.support import PATTERNS, Network, assert_identical, batch, orthogonality_error


def fresh_network():
    torch.manual_seed(0)
    return Network()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("design", ["partition", "bernoulli"])
def test_lightning(tmp_path, design):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = fresh_network()

        def training_step(self, pair):
            return (self.network(pair[0]) - pair[1]).square().mean()

        def configure_optimizers(self):
            return geobis.Adam(
                geobis.param_groups(self.network, orthogonal=PATTERNS), 0.01, design=design
            )

    def fit(epochs, checkpoint=None):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(
            max_epochs=epochs,
            accelerator="cpu",
            precision="bf16-mixed",
            gradient_clip_val=1.0,
            **quiet,
        )
        loader = torch.utils.data.DataLoader([batch(step) for step in range(3)], batch_size=None)
        trainer.fit(Module(), loader, ckpt_path=checkpoint)
        return trainer

    fit(1).save_checkpoint(tmp_path / "run.ckpt")
    resumed = fit(2, tmp_path / "run.ckpt").model
    assert_identical(resumed, fit(2).model)
    assert orthogonality_error(resumed.network.wide.weight) < 2e-6


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (geobis.Adam, {"design": "partition"}),
        (geobis.Adam, {"design": "bernoulli"}),
        (geobis.Muon, {}),
    ],
)
def test_hugging_face_trainer(tmp_path, kind, options):
    import transformers

    def fit(checkpoint=None):
        torch.manual_seed(0)
        sizes = {
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
        }
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=20, **sizes))
        groups = geobis.param_groups(
            model, orthogonal="*.o_proj.weight", isospectral="*.q_proj.weight"
        )
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=6,
            save_steps=3,
            warmup_steps=2,
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
        )
        data = [{"input_ids": row, "labels": row} for row in torch.randint(20, (48, 6))]
        optimizers = kind(groups, 0.01, **options), None
        transformers.Trainer(model, arguments, train_dataset=data, optimizers=optimizers).train(
            checkpoint
        )
        return model

    whole = fit()
    assert_identical(fit(str(tmp_path / "checkpoint-3")), whole)
    assert orthogonality_error(whole.model.layers[0].self_attn.o_proj.weight) < 2e-6
