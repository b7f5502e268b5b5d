"""Classifying EEG covariances by their means and by tangent features, beside pyRiemann."""

from functools import partial
from pathlib import Path

import scipy.io
import torch
from pyriemann.classification import MDM
from pyriemann.geometry.mean import mean_riemann
from pyriemann.tangentspace import TangentSpace
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

import geobis
from benchmarks.page import figure, publish, table
from benchmarks.timing import milliseconds


@threadpool_limits.wrap(1)
def main(data_dir: Path | None) -> None:
    if data_dir is None:
        raise SystemExit("Give --data-dir a folder with eeg/MotorImagery.mat.")
    data = scipy.io.loadmat(data_dir / "eeg" / "MotorImagery.mat", simplify_cells=True)["data"]
    everything = torch.from_numpy(data["data"]).permute(2, 0, 1)
    (train, labels), (test, truth) = (
        (everything[at], torch.from_numpy(data["labels"][at]).long() - 1)
        for at in (data[key].astype(int) - 1 for key in ("idxTraining", "idxTest"))
    )
    classes = [train[labels == label] for label in labels.unique()]
    means = torch.stack([geobis.mean(each, "spd") for each in classes])
    centre, peer = geobis.mean(train, "spd"), TangentSpace().fit(train.numpy())
    sides = {
        "geobis": (
            geobis.distance(test[:, None], means, "spd").argmin(1).numpy(),
            partial(geobis.logmap, centre, manifold="spd", coordinates=True),
            lambda: [geobis.mean(each, "spd") for each in classes],
        ),
        "pyRiemann": (
            MDM().fit(train.numpy(), labels.numpy()).predict(test.numpy()),
            lambda points: peer.transform(points.numpy()),
            lambda: [mean_riemann(each.numpy()) for each in classes],
        ),
    }
    times, rows = milliseconds({name: side[2] for name, side in sides.items()}), []
    for name, (nearest, features, _) in sides.items():
        linear = LogisticRegression().fit(features(train), labels).predict(features(test))
        shares = (f"{(each == truth.numpy()).mean():.1%}" for each in (nearest, linear))
        rows.append([name, *shares, figure(times[name])])
    publish("covariances", table(["", "Nearest mean", "Tangent features", "Four means, ms"], rows))
