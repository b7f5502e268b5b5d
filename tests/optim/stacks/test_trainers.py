"""Lightning and the Hugging Face Trainer: a resumed run ends as the uninterrupted one."""

import pytest
import torch

import geobis
from tests.recipes.test_muon import language_model
from tests.support import PATTERNS, Network, assert_identical, batch, orthogonality_error


def fresh_network():
    torch.manual_seed(0)
    return Network()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (geobis.Adam, {"lr": 0.01, "design": "bernoulli"}),
        (geobis.SGD, {"lr": 0.01, "momentum": 0.9}),
        (geobis.Muon, {}),
        (geobis.LBFGS, {"max_iter": 2}),
    ],
)
def test_lightning(tmp_path, kind, options):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = fresh_network()

        def training_step(self, pair):
            return (self.network(pair[0]) - pair[1]).square().mean()

        def configure_optimizers(self):
            return kind(geobis.param_groups(self.network, orthogonal=PATTERNS), **options)

    def fit(epochs, checkpoint=None):
        quiet = {
            "default_root_dir": tmp_path,
            "enable_checkpointing": False,
            "enable_progress_bar": False,
        }
        trainer = lightning.Trainer(
            max_epochs=epochs,
            accelerator="cpu",
            precision="32-true" if kind is geobis.LBFGS else "bf16-mixed",
            callbacks=[lightning.pytorch.callbacks.LearningRateMonitor("step", log_momentum=True)],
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
        (geobis.SGD, {}),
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
        given = {"optimizers": (kind(groups, 0.01, **options), None)}
        if kind is geobis.Muon:
            # The form that the Trainer asks for under FSDP.
            given = {"optimizer_cls_and_kwargs": (kind, {"params": groups, "lr": 0.01})}
        transformers.Trainer(model, arguments, train_dataset=data, **given).train(checkpoint)
        return model

    whole = fit()
    assert_identical(fit(str(tmp_path / "checkpoint-3")), whole)
    assert orthogonality_error(whole.model.layers[0].self_attn.o_proj.weight) < 2e-6


def test_the_trainer_builds_muon_for_the_model_that_it_trains(tmp_path):
    import transformers

    def fit(checkpoint=None):
        model = language_model("llama")
        quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True}
        arguments = transformers.TrainingArguments(tmp_path, max_steps=6, save_steps=3, **quiet)
        data = [{"input_ids": row, "labels": row} for row in torch.randint(20, (48, 6))]
        given = {"optimizer_cls_and_kwargs": geobis.Muon.for_trainer(steps=6)}
        trainer = transformers.Trainer(model, arguments, train_dataset=data, **given)
        # As TRL adds its adapters, after the caller has let go of the model.
        model.lm_head = torch.nn.Linear(32, 50)
        trainer.train(checkpoint)
        assert trainer.optimizer.state[model.lm_head.weight]["step"] == 6
        assert "no schedule of its own" in trainer.optimizer.optimizer.summary()
        return model

    whole = fit()
    assert_identical(fit(str(tmp_path / "checkpoint-3")), whole)


@pytest.mark.filterwarnings("ignore")
def test_lightnings_average_of_orthogonal_convolutions():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.stretches = geobis.nn.OrthogonalConv2d(4, 4, 3, bias=False), []

        def training_step(self, images):
            return (self.layer(images) - images).square().mean()

        def validation_step(self, images):
            self.stretches.append((self.layer(images).norm() / images.norm()).item())

        def configure_optimizers(self):
            return geobis.Adam(geobis.param_groups(self), 0.05)

    average = lightning.pytorch.callbacks.EMAWeightAveraging(decay=0.8)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    loader = torch.utils.data.DataLoader(torch.randn(4, 4, 5, 5))
    trainer = lightning.Trainer(max_epochs=2, accelerator="cpu", callbacks=[average], **quiet)
    trainer.fit(module := Module(), loader, loader)
    assert module.stretches == pytest.approx([1] * 10, abs=1e-5)
