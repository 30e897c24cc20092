"""These are the recipe's keys. Those that TensorRT-LLM has keep its names and meanings.

`make docs` turns the docstring under each key into docs/recipes.md and the JSON Schema, so links are relative to docs/.
A default that is worked out is stated last, after "Default:". One that the engine also has is taken from
`EngineSettings`, so that it is written once.
"""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from kimi_launch.kernels.registry.attention_kernels import MlaDecodeBackend
from kimi_launch.kernels.registry.operators import ALL_PACKAGES
from kimi_launch.kernels.registry.support import Backend, KernelPolicy
from kimi_launch.orchestrator.recipe.endpoint import Endpoint
from kimi_launch.orchestrator.recipe.fields import (
    Count,
    Number,
    Size,
    Text,
    Whole,
    comma_separated,
    derived_if,
    spelled,
)
from kimi_launch.orchestrator.recipe.slurm_fields import Directive, Line, Mount, Name, Shell, TimeLimit
from kimi_launch.workers.spec.drafter_config import DrafterConfig
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from kimi_launch.workers.spec.settings import EngineSettings

GpuName = Literal["h100", "h200", "b200", "gb200", "b300", "gb300", "rtx-pro-6000", "cpu"]

MAX_RANKS = 1024
MAX_BATCH_SIZE = 65536

Ranks = Annotated[Whole, Field(ge=1, le=MAX_RANKS)]
Layers = Annotated[Whole, Field(ge=-(2**31), le=2**31 - 1)]  # preflight refuses a stage with too few, with a remedy
BatchSize = Annotated[Whole, Field(ge=1, le=MAX_BATCH_SIZE)]
Seconds = Annotated[Number, Field(gt=0, le=10**7)]
EndpointText = Annotated[Text, AfterValidator(lambda text: str(Endpoint.parse(text)))]

DRAFTERS = ("SA", "DSpark")


def drafter_name(value: Any) -> Any:
    return next((name for name in DRAFTERS if name.lower() == str(value).strip().lower()), value)


def _known_operator(name: str) -> str:
    if name == "mla_decode":
        raise ValueError("Input should leave out mla_decode, for which there is kernels.mla_decode=torch")
    if name not in ALL_PACKAGES:
        raise ValueError(f"Input should be one of {', '.join(each for each in ALL_PACKAGES if each != 'mla_decode')}")
    return name


def _origin(text: str) -> str:
    """Returns the origin as a browser spells it, since it is matched letter for letter."""
    origin = text.lower().removesuffix("/")
    if origin != "*" and not re.fullmatch(r"[a-z][a-z0-9+.-]*://[^/?#*@\s]+", origin):
        raise ValueError('Input should be a scheme and a host with no path, such as http://localhost:3000, or "*"')
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin)


def _traces_url(text: str) -> str:
    """Returns the URL with OTLP's usual path, if it has none."""
    url = re.fullmatch(r"(https?://(?:[\w.-]+|\[[0-9a-fA-F:]+\])(?::(\d{1,5}))?)(/[!-~]*)?", text, re.ASCII)
    if url is None or int(url[2] or 0) > 65535:
        raise ValueError("Input should be the URL of a collector's HTTP port (not gRPC), such as http://collector:4318")
    return f"{url[1]}/v1/traces" if url[3] in (None, "/") else text


class Section(BaseModel):
    """This is the base of a recipe and its sections, which are frozen and treat an empty key as an absent one."""

    # Extras are TensorRT-LLM's keys, which preflight lists or refuses. `read_recipe` lets no others in.
    model_config = ConfigDict(extra="allow", frozen=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_empty_keys(cls, values: Any) -> Any:
        """A key or a section left empty has its default."""
        if not isinstance(values, dict):
            return values
        keep = cls._null_has_meaning()
        return {k: v for k, v in values.items() if v is not None or k in keep or k not in cls.model_fields}

    @classmethod
    def _null_has_meaning(cls) -> tuple[str, ...]:
        return ()


class Cluster(Section):
    """The `cluster` section describes the machines."""

    gpu: Annotated[GpuName, spelled()] | None = None
    """The kind of GPU, which `--gpu` can give instead. Required."""
    nodes: Ranks | None = None
    """The number of nodes, for all instances together. Default: the fewest that hold the ranks evenly, and split no
    stage or instance that would fit one; 1 on `cpu`."""
    gpus_per_node: Ranks | None = None
    """The GPUs in a node. Default: 4 for `gb200` and `gb300`, else 8."""
    host_memory: Size | None = None
    """A node's memory. Default: 960 GB for `gb200` and `gb300`, this machine's on `cpu`, else 2,000 GB."""
    env: dict[Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")], Text] = Field(default_factory=dict)
    """Environment variables for the ranks, such as NCCL's. They are stored in clear, so put no secret here."""


class CudaGraphs(Section):
    """The `cuda_graph_config` section chooses the batch sizes that get a CUDA graph."""

    max_batch_size: Annotated[BatchSize | None, derived_if(0)] = None
    """The largest graph, at most `max_batch_size` and `max_num_tokens`. Larger batches run eagerly. Default: the
    largest in `batch_sizes`, or else as large as allowed."""
    batch_sizes: list[BatchSize] = Field(default_factory=list)
    """The batch sizes that get a graph. Those above the largest graph are dropped, and its size is added. Default: 1,
    2, 4 and so on."""
    enable_padding: bool | None = None
    """Pad a batch up to the next size. If false, only those exact sizes use a graph. A CPU pads only if this is true,
    and else has [a tape](cpu.md#tapes) for each size. Torch's MLA decode would read `max_seq_len` rows in a graph, so
    with it a GPU has graphs only if this is true. Default: on a GPU."""
    prefill_tokens: list[Count] | None = None
    """The sizes of the [graphs](graphs.md) for steps with prefills, in tokens, with the decodes and drafts beside them.
    Those above `max_num_tokens` are lowered to it. A larger step runs eagerly, and with `[]` every prefill does. With
    several replicas, sizes to which the others would be padded too far are [left out](graphs.md#several-replicas).
    Default: 16, 32, and the multiples of 64 up to 576."""


class Moe(Section):
    """The `moe_config` section says how the work of the MoE layers is divided."""

    max_num_tokens: Count = 16384
    """The tokens that a rank's experts take at once. Fewer need less memory, but each piece reads the experts' weights
    again. Unless the recipe sets it, it is [raised to a whole step](preflight.md#the-experts-step) where there is
    room."""
    split_projections: bool | None = None
    """In a small TEP step, each rank reads only [a slice](layouts.md#small-steps) of the router and the latent
    projections, at the price of two more all-reduces a layer. Default: where those stay within an NVLink domain."""


class MambaStateConfig(Section):
    """The `mamba_state_config` section says how many snapshots of KDA state are kept, and how often one is taken."""

    periodic_snapshot_interval: Annotated[Whole, Field(ge=0, le=2**31 - 1)] = EngineSettings.periodic_snapshot_interval
    """Tokens between a long prompt's state snapshots, rounded up to whole pages; 0 for none."""
    num_snapshots: Count | None = None
    """A replica's slots for state snapshots, which take their memory from the pages. A conversation needs one. Without
    it they get [a share](caching.md#slots)."""


class KvCache(Section):
    """The `kv_cache_config` section sizes the caches, and controls prefix reuse."""

    dtype: Annotated[Literal["auto", "bfloat16", "float32", "fp8"], spelled(bf16="bfloat16", fp32="float32")] = "auto"
    """Of the MLA rows. `auto` is the model's, and [FP8](caching.md#fp8-rows) is lossy."""
    free_gpu_memory_fraction: Annotated[Number, Field(gt=0, le=1)] = EngineSettings.free_gpu_memory_fraction
    """The pools' share of what is free after the load; never the room that a step needs."""
    max_tokens: Count | None = None
    """A cap on a replica's cache, rounded up to whole pages. Without one, `cpu` takes at most 256 MiB a rank and 1 GiB
    in all, or one `max_seq_len` if that is more."""
    tokens_per_block: Annotated[Whole, Field(ge=1, le=65536)] = EngineSettings.tokens_per_block
    """The tokens in a page."""
    enable_block_reuse: bool = EngineSettings.enable_block_reuse
    """[Reuse prefixes](caching.md#prefix-reuse) between requests. If false, there is no host tier either."""
    host_cache_size: Size = ByteSize(EngineSettings.host_cache_size)
    """The [host tier](caching.md#the-host-tier) of each rank, pages and state snapshots together."""
    mamba_state_config: MambaStateConfig = Field(default_factory=MambaStateConfig)
    """Snapshots of the KDA state."""


class Speculation(Section):
    """The `speculative_config` section turns on speculative decoding, and chooses the drafter."""

    decoding_type: Annotated[Text, BeforeValidator(drafter_name)]  # preflight refuses all but DRAFTERS
    """The drafter: a suffix automaton, or a DSpark model."""
    max_draft_len: Annotated[Whole, Field(ge=1, le=64)] | None = None
    """Drafts for a request in a step: at most 64, and below `max_num_tokens`. Required."""
    backoff: bool = EngineSettings.draft_backoff
    """[Pause drafting](drafting.md#backing-off) where it loses time."""
    max_matching_ngram_size: Annotated[Count | None, derived_if(-1)] = None
    """SA: the length of the suffix to look for. Default: the longest, which -1 also means."""
    speculative_model: Annotated[Text, Field(min_length=1)] = "Inferact/Kimi-K3-DSpark"
    """DSpark: the [drafter](recipes.md#drafters), as a folder, a Hugging Face id or `nano-k3-dspark`. For K3.1
    the default is `Inferact/Kimi-K3.1-Pro-DSpark-preview`."""
    sliding_window: Annotated[Whole, Field(ge=0, le=2**31 - 1)] | None = None
    """DSpark: the tokens of context that it reads; 0 for all. Default: as in the drafter's config."""
    taps: Annotated[Literal["prefix", "mixture"], spelled()] = DrafterConfig.taps
    """DSpark: `prefix` reads a tapped layer's running sum, and `mixture` the next layer's input."""

    @model_validator(mode="after")
    def _require_draft_length(self) -> Self:
        if self.decoding_type in DRAFTERS and self.max_draft_len is None:
            raise ValueError("Input should have max_draft_len too")
        return self


class KernelChoice(Section):
    """The `kernels` section chooses the kernels' backends, and how they are checked."""

    backend: Annotated[Backend, spelled()] = KernelPolicy.backend
    """For every operator. `auto` is Triton on a GPU. On a CPU it is [Numba](cpu.md) if that is installed, and else
    torch."""
    mla_decode: Annotated[MlaDecodeBackend, spelled()] = KernelPolicy.mla_decode
    """The [MLA decode kernel](attention.md#mla-decode)."""
    torch_operators: list[Annotated[Text, AfterValidator(_known_operator)]] = Field(default_factory=list)
    """[Operators](kernels.md#what-runs-where) that run in torch whatever `backend` is, to avoid a faulty kernel."""
    all_reduce: Annotated[Literal["auto", "flashinfer", "symmetric-memory", "nccl"], spelled()] = "auto"
    """What carries [small all-reduces](collectives.md#the-all-reduce). `auto` times those that the GPUs allow."""
    moe_dispatch: Annotated[Literal["auto", "flashinfer", "nccl"], spelled()] = "auto"
    """What [dispatches](collectives.md#the-routed-dispatch) a small step's tokens under attention DP. `auto` times
    those that the GPUs allow."""
    tuning: Annotated[Text, Field(min_length=1)] | None = None
    """A file of [launch configurations](kernels.md#tuning)."""
    self_check: bool = EngineSettings.self_check
    """[Compare](kernels.md#the-self-check) the kernels with torch's, and the graphs with eager steps, at the start."""
    on_mismatch: Annotated[Literal["fallback", "stop"], spelled()] = KernelPolicy.on_mismatch
    """What follows when a kernel that `auto` chose fails at the start: a [fallback](kernels.md#fallbacks), or the
    end of the launch."""
    cache_dir: Annotated[Text, Field(min_length=1)] | None = None
    """Where each node keeps its [kernel cache](launching.md#the-kernel-cache), in a private subfolder. Default:
    `/var/tmp`."""


class KvEvents(Section):
    """The `kv_events` section says where KV cache events are published for outside routers."""

    endpoint: EndpointText = "tcp://127.0.0.1:5557"
    """A ZeroMQ PUB socket, over TCP. `tcp://*:5557` binds every interface."""
    bind: bool = True
    """If false, connect to a subscriber that binds."""
    replay_endpoint: EndpointText | None = None
    """A ROUTER socket, always bound, from which subscribers [catch up](caching.md#catching-up)."""
    buffer_steps: Annotated[Whole, Field(ge=1, le=1_000_000)] = 10_000
    """The batches that the controller keeps for `replay_endpoint`, for each replica."""
    buffer_size: Size = ByteSize(64 * 2**20)
    """The most that those batches may take, for each replica. The oldest make room."""
    topic: Annotated[Text, Field(max_length=1024)] = ""
    """The first frame of each message. llm-d expects the form `kv@pod-0@kimi-k3`."""

    @model_validator(mode="after")
    def _require_a_peer(self) -> Self:
        if not self.bind and Endpoint.parse(self.endpoint).wildcard:
            raise ValueError("Input should name a host to connect to in endpoint, since bind is false")
        return self

    def endpoints(self) -> dict[str, Endpoint]:
        """Returns the endpoints of replica 0, by key."""
        texts = {"endpoint": self.endpoint, "replay_endpoint": self.replay_endpoint}
        return {key: Endpoint.parse(text) for key, text in texts.items() if text}

    def bound_endpoints(self) -> dict[str, Endpoint]:
        return {key: endpoint for key, endpoint in self.endpoints().items() if self.bind or key != "endpoint"}


class Disaggregation(Section):
    """The `disaggregation` section gives prefill and decode instances of their own."""

    prefill: dict[str, Any] = Field(default_factory=dict)
    """[Top-level keys](instances.md#prefill-and-decode-apart) that differ on the prefill side, such as `instances` and
    the layout's."""
    decode: dict[str, Any] = Field(default_factory=dict)
    """The same for the decode side."""
    min_remote_tokens: Count = 512
    """A prompt of which its decode replica lacks fewer tokens is prefilled there."""
    transport: Annotated[Literal["auto", "nixl", "torch"], spelled()] = EngineSettings.kv_transport
    """What [moves the cache](instances.md#transports). `auto` is NIXL where it works, and else torch.distributed."""
    transfer_timeout_s: Seconds = EngineSettings.kv_transfer_timeout_s
    """Seconds for one transfer, and at most half of `supervision.step_timeout_s`. After that, the decode replica
    prefills the prompt itself."""


class Tls(Section):
    """The `server.tls` section makes the server speak HTTPS, and nothing else."""

    cert_file: Annotated[Text, Field(min_length=1)]
    """A PEM file with the server's [certificate](access.md#tls), and then those of its issuers."""
    key_file: Annotated[Text, Field(min_length=1)]
    """A PEM file with its private key, not encrypted."""


class Server(Section):
    """The `server` section configures the HTTP server."""

    host: Annotated[Text, Field(min_length=1)] = "127.0.0.1"
    """The address to listen on. Any but loopback [needs a key](access.md)."""
    port: Annotated[Whole, Field(ge=0, le=65535)] = 8000
    """The port to listen on; 0 for any free one."""
    api_key_file: Text | None = None
    """A file with one key, which is an admin's."""
    api_keys_file: Text | None = None
    """A YAML list of [named keys](access.md#named-keys), which is read again when it changes."""
    tls: Tls | None = None
    """The files for [HTTPS](access.md#tls)."""
    served_model_name: Annotated[Text, Field(min_length=1)] = "kimi-k3"
    """The model's name in the API."""
    model_aliases: list[Annotated[Text, Field(min_length=1)]] = Field(default_factory=list)
    """Other [names](api.md#model-names) that requests may give the model; `"*"` takes any. Its hub id always works."""
    cors_origins: list[Annotated[Text, AfterValidator(_origin)]] = Field(default_factory=list)
    """The [web pages](api.md#browsers) that may call the API, such as `http://localhost:3000`; `"*"` allows any."""
    max_queued_requests: Annotated[Whole, Field(ge=0)] = 1024
    """Sequences that may wait beyond those that can run. More get a 429."""
    allow_priority: bool = False
    """Lets a request go ahead of others with a [`priority`](api.md#priority) below 0. Any may give way to them."""
    image_hosts: list[Annotated[Text, Field(min_length=1)]] = Field(default_factory=list)
    """The hosts from which images may be [fetched](images.md#fetching)."""
    request_log: bool = True
    """Writes [a line for each request](monitoring.md#the-request-log) to the run folder, with none of its text."""
    otlp_traces_endpoint: Annotated[Text, AfterValidator(_traces_url)] | None = None
    """The OTLP/HTTP collector for [traces](monitoring.md#traces), such as `http://collector:4318`."""


class Supervision(Section):
    """The `supervision` section sets the timeouts, and says what survives a fault."""

    startup_timeout_s: Seconds = 900
    """Seconds without progress before a start counts as stuck."""
    step_timeout_s: Seconds = 120
    """Seconds without a finished step, while requests wait, before the ranks count as stuck."""
    max_restarts: Annotated[Whole, Field(ge=0)] = 3
    """An instance's restarts after faults, in an hour. One more fault ends it, and the launch ends with the last."""
    resume_requests: bool = True
    """Requests [go on elsewhere](instances.md#requests-resume) when their instance fails, and wait while none serves.
    If false, they fail at once."""
    resume_timeout_s: Seconds = 600
    """Seconds for which a request waits while no instance serves."""
    keep_weights: bool = True
    """A [holder](instances.md#weights-outlive-their-rank) keeps each rank's weights and host tier across restarts."""
    drain_timeout_s: Annotated[Number, Field(ge=0, le=10**7)] = 20
    """Seconds for which requests in flight may finish after a stop signal, or before a planned restart. Keep it below
    Slurm's `KillWait`, which is usually 30."""
    node_timeout_s: Seconds = 30
    """Seconds for which a lost node may come back."""


class Container(Section):
    """The `slurm.container` section runs a job in a Pyxis container."""

    image: Line
    """A Pyxis image that has kimi-launch."""
    mounts: list[Mount] = Field(default_factory=list)
    """`SOURCE[:TARGET[:FLAGS]]`, one an entry."""


class Slurm(Section):
    """The `slurm` section holds the options of the jobs that `kimi-launch sbatch` makes."""

    account: Name | None = None
    """The account to charge. Default: the cluster's."""
    partition: Name | None = None
    """The partition to run in. Default: the cluster's."""
    qos: Name | None = None
    """The quality of service. Default: the cluster's."""
    time: TimeLimit | None = None
    """The time limit, such as `90`, `4:00:00` or `2-12`. Default: the cluster's."""
    requeue: bool = False
    """Near its time limit the job drains and [requeues itself](slurm.md#last-beyond-one-job), until it is cancelled."""
    setup: Shell | None = None
    """Bash to run first, inside the container if there is one. A failing command fails the job. The job then calls the
    `kimi-launch` on its `PATH`."""
    container: Container | None = None
    """Run the job in a [container](slurm.md#containers)."""
    directives: list[Directive] = Field(default_factory=list)
    """Long options of `sbatch`, one an entry. Each replaces the [derived one](slurm.md#what-a-job-asks-for) of its
    name."""


class Recipe(Section):
    """A recipe describes a whole deployment: the model, the machines, the parallel layout and every setting."""

    model: Annotated[Text, Field(min_length=1)] = "moonshotai/Kimi-K3"
    """The [model](recipes.md#models): a folder, a Hugging Face id, `nano-k3` or `mini-k3`."""
    cluster: Cluster = Field(default_factory=Cluster)
    """The machines."""
    instances: Ranks = 1
    """[Whole copies](instances.md) of the model behind one address, each of which starts, fails and restarts alone."""
    disaggregation: Disaggregation | None = None
    """[Prefill and decode](instances.md#prefill-and-decode-apart) share their instances without this section."""
    tensor_parallel_size: Ranks = 1
    """The ranks of one pipeline stage, and so all of an instance's if there is one stage. Default: the fewest that
    the sizes of experts, attention DP and DCP need, or 1."""
    pipeline_parallel_size: Ranks = ParallelConfig.pp_size
    """[Pipeline stages](layouts.md#pipeline-stages), each with `tensor_parallel_size` ranks and its own layers."""
    pp_partition: Annotated[list[Layers] | None, BeforeValidator(comma_separated), derived_if(1)] = None
    """The number of layers in each stage, as `[47, 46]` or `47,46`. Default: balanced by the bytes of their weights."""
    moe_expert_parallel_size: Annotated[Ranks | None, derived_if(-1)] = None
    """Groups of experts. With fewer groups than ranks, a group's ranks split its experts' width, in whole groups of
    scales. Default: a stage's ranks over `moe_tensor_parallel_size`."""
    moe_tensor_parallel_size: Annotated[Ranks | None, derived_if(-1)] = None
    """The ranks in such a group. Default: a stage's ranks over `moe_expert_parallel_size`, or 1."""
    enable_attention_dp: bool = False
    """If true, a stage's ranks form several replicas, each with its own requests. If false, the layout is TEP."""
    attention_dp_size: Ranks | None = None
    """With `enable_attention_dp`, the number of [replicas](layouts.md#attention-dp-x-tp). Default: one for each rank of
    a stage, which is DEP."""
    decode_context_parallel_size: Ranks = ParallelConfig.dcp_size
    """DCP: ranks that [share out MLA pages](caching.md#decode-context-parallelism). Must divide a replica's ranks."""
    dtype: Annotated[Literal["auto", "bfloat16", "float32"], spelled(bf16="bfloat16", fp32="float32")] = "auto"
    """Of weights and activations. `auto` is the checkpoint's. Quantised experts stay packed."""
    fp8_weights: bool = EngineSettings.fp8_weights
    """Hold the dense matrices in [8 bits](kernels.md#fp8-weights). Lossy. Block FP8 in a checkpoint stays as it is."""
    fp8_activations: bool = EngineSettings.fp8_activations
    """Round the MXFP4 experts' inputs to [8 bits](experts.md#fp8-activations), so that Blackwell multiplies the weights
    as they are stored. Lossy. Refused for NVFP4 experts."""
    load_format: Annotated[Literal["auto", "dummy"], spelled()] = "auto"
    """`dummy` gives seeded random weights, the same in every layout."""
    max_layers: Count | None = None
    """Load only the first layers, for trials. Default: all."""
    max_batch_size: BatchSize = 16
    """Running requests, for each replica."""
    max_num_tokens: Count = 8192
    """Tokens in a step, for each replica."""
    max_seq_len: Annotated[Count, Field(ge=2)] | None = None
    """Prompt and answer together. Default: the model's, cut to `kv_cache_config.max_tokens`, or else on `cpu` to
    32,768."""
    enable_chunked_prefill: bool = EngineSettings.enable_chunked_prefill
    """If false, a prompt must fit one step."""
    max_mixed_prefill_tokens: Count = EngineSettings.max_mixed_prefill_tokens
    """Prompt tokens in a step [while streams are running](scheduling.md#a-step). Fewer keep the streams smoother, and
    more bring first tokens sooner."""
    min_sequence_parallel_tokens: Count = EngineSettings.min_sequence_parallel_tokens
    """A step with at least so many tokens is [run by token](layouts.md#prefill-by-token) between the blocks. It
    also decides when ranks [share K3.1's indexer's work](sparse-attention.md#how-positions-are-chosen)."""
    max_prefill_wait_steps: Annotated[Whole, Field(ge=0, le=4096)] = EngineSettings.max_prefill_wait_steps
    """The most steps for which a prefill [waits for other replicas'](scheduling.md#replicas-in-step)."""
    disable_overlap_scheduler: bool = EngineSettings.disable_overlap_scheduler
    """If true, the host waits for each step's tokens before it plans the next."""
    cuda_graph_config: CudaGraphs | None = Field(default_factory=CudaGraphs)
    """[CUDA graphs](architecture.md#decode-steps) are on unless this is null or left blank; then every step runs
    eagerly."""
    moe_config: Moe = Field(default_factory=Moe)
    """The routed experts."""
    kv_cache_config: KvCache = Field(default_factory=KvCache)
    """The [caches](caching.md)."""
    speculative_config: Annotated[Speculation | None, BeforeValidator(lambda value: value or None)] = None
    """[Drafting](drafting.md) is off without this section."""
    kernels: KernelChoice = Field(default_factory=KernelChoice)
    """Which [kernels](kernels.md) run."""
    kv_events: KvEvents | None = None
    """[KV events](caching.md#kv-events) are off without this section."""
    server: Server = Field(default_factory=Server)
    """The [HTTP server](api.md)."""
    supervision: Supervision = Field(default_factory=Supervision)
    """How [faults](faults.md) are met."""
    slurm: Slurm = Field(default_factory=Slurm)
    """For [jobs](slurm.md) that `kimi-launch sbatch` makes."""

    @field_validator("pipeline_parallel_size")
    @classmethod
    def _bound_all_ranks(cls, stages: int, info: ValidationInfo) -> int:
        ranks = info.data.get("tensor_parallel_size", 1)
        if stages * ranks > MAX_RANKS:
            most = f"at most {MAX_RANKS // ranks}, since each stage has {ranks} ranks"
            raise ValueError(f"Input should be {most} and a recipe may have {MAX_RANKS} in all")
        return stages

    @classmethod
    def _null_has_meaning(cls) -> tuple[str, ...]:
        return ("cuda_graph_config",)  # no graphs
