"""Each seed draws a deployment: its instances, their layouts and tiny pools, and how it is supervised."""

from dataclasses import dataclass, replace

from kimi_launch.workers.spec.drafter_config import read_drafter_config
from kimi_launch.workers.spec.memory.sizing import PoolSizes, host_page_bytes, host_state_bytes
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from kimi_launch.workers.spec.settings import EngineSettings
from tests.support.golden import K3_SHAPES
from tests.support.workers.engines import settings_for

MAX_SEQ_LEN = 40
HOSTS = [(0, 0), (0, 0), (3, 1), (8, 2), (20, 5), (60, 15)]  # room for (pages, snapshots)
PARTITIONS = [(), (), (), (5, 4), (1, 6, 2)]
DRAFT_MODEL = read_drafter_config(K3_SHAPES.with_name("kimi-k3-dspark-shapes"))
DRAFTING = [(0, None), (0, None), (0, None), (2, None), (7, None), (3, DRAFT_MODEL)]


@dataclass(frozen=True)
class Side:
    settings: EngineSettings
    sizes: PoolSizes
    instances: int


@dataclass(frozen=True)
class Deployment:
    sides: list[Side]  # The prefill side, if there is one, is the first.
    min_remote_tokens: int
    resume_timeout_s: float | None
    drain_timeout_s: float

    def traits(self):
        is_apart, layouts = len(self.sides) > 1, [side.settings.parallel_config for side in self.sides]
        traits = {
            "one instance": not is_apart and self.sides[0].instances == 1,
            "several instances of one role": any(side.instances > 1 for side in self.sides),
            "prefill apart": is_apart,
            "DEP": any(layout.dp_size > 1 for layout in layouts),
            "pipeline stages": any(layout.pp_size > 1 for layout in layouts),
            "resuming off": self.resume_timeout_s is None,
        }
        return [name for name, holds in traits.items() if holds]


def draw_deployment(random):
    max_draft_len, drafter = random.choice(DRAFTING)
    common = {"tokens_per_block": random.randint(1, 5), "max_draft_len": max_draft_len, "drafter": drafter}
    roles = ["prefill", "decode"] if random.random() < 0.65 else ["both"]
    return Deployment(
        [draw_side(random, role=role, **common) for role in roles],
        min_remote_tokens=random.choice([1, 1, 4, 10]),
        resume_timeout_s=random.choice([None, 1.5, 60, 60, 60, 60]),
        drain_timeout_s=random.choice([0, 0.2, 10]),
    )


def draw_side(random, **common):
    partition = random.choice(PARTITIONS)
    dp_size = 1 if partition else random.choice([1, 1, 2, 3])
    layout = ParallelConfig(4 * dp_size, 4 * dp_size, dp_size, random.choice([1, 1, 2, 4]), len(partition) or 1)
    batch, chunked = random.randint(1, 5), random.random() < 0.85
    settings = settings_for(
        parallel_config=layout,
        pp_partition=partition,
        max_seq_len=MAX_SEQ_LEN,
        max_batch_size=batch,
        max_num_tokens=random.randint(batch, 24) if chunked else MAX_SEQ_LEN,
        enable_chunked_prefill=chunked,
        periodic_snapshot_interval=random.choice([0, 3, 8]),
        disable_overlap_scheduler=random.random() < 0.15,
        draft_backoff=False,
        cache_events="hashes",
        **common,
    )
    pages, snapshots = random.choice(HOSTS)
    host_bytes = pages * host_page_bytes(settings) + snapshots * host_state_bytes(settings)
    sizes = PoolSizes(
        settings.rank_pages_for(MAX_SEQ_LEN) + random.choice([0, 1, 3, 8, 40]), random.choice([0, 1, 2, 4, 30])
    )
    return Side(replace(settings, host_cache_size=host_bytes), sizes, random.choice([1, 1, 2, 3]))
