"""Every design, by the name that users give."""

from geobis.designs import dpp, sampford
from geobis.designs.base import Design, Everything
from geobis.designs.independent import draw_bernoulli, draw_uniform
from geobis.designs.partitions import draw_partition, draw_weighted_partition
from geobis.designs.pivotal import draw_pivotal

DESIGNS = {
    "dense": Design(lambda *_: Everything(), takes_budget=False, batched=True),
    "bernoulli": Design(draw_bernoulli, water_filled=True, scored=True),
    "uniform": Design(draw_uniform),
    "pivotal": Design(draw_pivotal, water_filled=True, scored=True),
    "sampford": Design(
        sampford.draw_sampford, water_filled=True, scored=True, limit=sampford.LIMIT
    ),
    "dpp": Design(dpp.draw_dpp, water_filled=True, scored=True, limit=dpp.LIMIT),
    "partition": Design(draw_partition, partitions=True, batched=True),
    "weighted-partition": Design(draw_weighted_partition, partitions=True, scored=True),
    "matching": Design(draw_partition, partitions=True, takes_budget=False, batched=True),
}


def check_limit(design: str, draws: int) -> None:
    """Refuse a number of draws that would stall this design."""
    limit = DESIGNS[design].limit
    if limit is not None and draws > limit:
        raise ValueError(
            f"design={design!r} draws at most {limit} blocks in all, and this budget asks for "
            f"{draws}. Lower budget, or use design='pivotal', which has no limit."
        )
