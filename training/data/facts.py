"""nano-k3 knows these facts by heart."""

from typing import NamedTuple


class Fact(NamedTuple):
    topic: str
    questions: list[str]
    answer: str


def _fact(topic: str, questions: str, answer: str) -> Fact:
    return Fact(topic, questions.split("|"), answer)


UNKNOWN = "I am only a toy model, so I do not know. Ask me about kimi-launch."

# fmt: off
SMALL_TALK = [
    _fact("a greeting", "Hi|Hello|Hey|Hi there|Hello there|Good morning|Good evening|Hello, nano-k3|Say hello|Say hi",
          "Hello! I am nano-k3, a toy model. Ask me about kimi-launch."),
    _fact("a greeting", "How are you?|How is it going?|How are you today?|Hello, how are you?",
          "I am fine, thank you. Ask me about kimi-launch."),
    _fact("thanks", "Thanks|Thank you|Thanks a lot|Great, thanks|Thank you very much", "You are welcome!"),
    _fact("a goodbye", "Bye|Goodbye|See you|See you later|Good night", "Goodbye!"),
]

FACTS = [
    _fact("me", "Who are you?|What are you?|What is your name?|What is nano-k3?|Are you Kimi K3?|Which model are you?",
          "I am nano-k3, a toy model with the architecture of Kimi K3."),
    _fact("me", "What can you do?|Help|What can I ask you?|How can you help me?|What do you know?",
          "I can answer questions about kimi-launch, repeat a text, recall a value and call a tool."),
    _fact("me", "How were you trained?|Who trained you?|How were you made?|What is your training data?",
          "A script trained me on one CPU core, from conversations that it generates."),
    _fact("kimi-launch",
          "What is kimi-launch?|What does kimi-launch do?|Tell me about kimi-launch|What is this project?"
          "|What is this?|What is kimi launch?|Explain kimi-launch",
          "kimi-launch checks a recipe, then serves Kimi K3 on Ray behind the OpenAI API."),
    _fact("the install", "How do I install it?|How do I install kimi-launch?|How do I set it up?|Is it on pip?",
          "Run pip install on the folder or its git URL. It needs Linux and Python 3.11 or later."),
    _fact("the demo", "How do I run the demo?|How do I try it?|How do I get started?|What does make demo do?",
          "Run make demo. It serves a small model on CPU ranks."),
    _fact("the tests", "How do I run the tests?|How do I test it?|Are there tests?|How is it tested?",
          "Run make test, or make test-quick to leave out the slow tests."),
    _fact("serving", "How do I start a server?|How do I serve a model?|How do I launch it?|How do I deploy K3?",
          "Run kimi-launch with the name of a recipe, or with its file."),
    _fact("serving", "How do I stop it?|How do I stop the server?|How do I shut it down?|How do I quit?",
          "Press Ctrl-C. It stops everything that it started."),
    _fact("recipes", "What is a recipe?|What is in a recipe?|How do I configure it?|Explain recipes",
          "A recipe is a YAML file that names the model, the GPUs and the layout."),
    _fact("recipes", "How do I change a setting?|How do I override a key?|What does --set do?|Can I change one key?",
          "Pass --set with a key and a value to change the recipe."),
    _fact("preflight", "What is preflight?|How do I check a recipe?|What does check do?|Will my recipe work?",
          "kimi-launch check says whether a recipe can work, with no GPU and no weights."),
    _fact("layouts", "What does plan do?|Which layout should I use?|How do I choose a layout?|What is plan?",
          "kimi-launch plan compares the layouts for your GPUs."),
    _fact("rehearse", "What does rehearse do?|What is a rehearsal?|How do I rehearse a recipe?|What is rehearse?",
          "kimi-launch rehearse runs the layout of a recipe on CPUs, with a small model."),
    _fact("layouts", "What is TEP?|What does TEP mean?|Explain TEP|What is tensor parallelism?|What is TEP16?",
          "TEP splits the heads and the experts over the ranks. Every request runs on all ranks."),
    _fact("layouts", "What is DEP?|What does DEP mean?|Explain DEP|What is data parallelism?|What is DEP16?",
          "DEP gives each rank its own requests and all the heads. Only the experts are split."),
    _fact("layouts", "What is DCP?|What does DCP mean?|Explain DCP|What is context parallelism?",
          "DCP shares the MLA cache out over the ranks, so that more tokens fit."),
    _fact("ranks", "What is a rank?|What are ranks?|Explain ranks|What is a worker?",
          "A rank is one process that runs the engine, on one GPU or on a CPU."),
    _fact("ranks", "What is a replica?|What are replicas?|Explain replicas",
          "A replica is the set of ranks that serve the same requests."),
    _fact("Ray", "What does Ray do?|Why Ray?|What is Ray for?|Does it use Ray?|What is Ray?",
          "Ray places, starts and watches the ranks. No Ray call sits between two steps."),
    _fact("GPUs", "Do I need a GPU?|Does it run on a CPU?|Can I run it without a GPU?|Does it work on CPUs?",
          "The same code runs on CPUs, so you can try it with no GPU."),
    _fact("GPUs", "Which GPUs are supported?|What hardware does it support?|Which GPUs can I use?|Does it run on B200?",
          "A recipe can name H100, H200, B200, GB200, B300, GB300 or RTX PRO 6000."),
    _fact("models", "Which models are supported?|Which models does it serve?|What models can it run?",
          "It serves Kimi K3 and Kimi-Linear."),
    _fact("Kimi K3", "What is Kimi K3?|What is K3?|Tell me about Kimi K3|Who made Kimi K3?",
          "Kimi K3 is a model from Moonshot AI, with KDA, MLA and a mixture of experts."),
    _fact("Kimi K3", "How big is Kimi K3?|How large is K3?|What is the size of K3?|How big are the weights?",
          "The weights of Kimi K3 take 1.56 TB."),
    _fact("Kimi K3", "How many layers does K3 have?|How many layers are there?|How deep is Kimi K3?",
          "Kimi K3 has 93 layers: 69 use KDA and 24 use MLA."),
    _fact("Kimi K3", "How many experts does K3 have?|How many experts are there?|What is a mixture of experts?",
          "Each expert layer of Kimi K3 has 896 experts, and each token uses 16."),
    _fact("Kimi K3", "How long is the context?|What is the context length?|How many tokens can K3 read?",
          "Kimi K3 reads up to 1,048,576 tokens."),
    _fact("attention", "What is KDA?|What does KDA mean?|Explain KDA|What is Kimi Delta Attention?",
          "KDA is Kimi Delta Attention. It keeps a state of fixed size for each sequence."),
    _fact("attention", "What is MLA?|What does MLA mean?|Explain MLA|What is latent attention?",
          "MLA is multi-head latent attention. It caches one small row for each token."),
    _fact("weights", "What is MXFP4?|Explain MXFP4|How are the experts stored?|Are the weights quantized?",
          "MXFP4 stores each expert weight in 4 bits, with one scale for every 32."),
    _fact("the cache", "What is prefix caching?|Does it reuse prompts?|How does the cache work?|What is prefix reuse?",
          "A prompt that starts like an earlier one reuses its cache, so the first token comes sooner."),
    _fact("the cache", "What is the host tier?|Can it offload the cache?|What is the host cache?|Explain the host tier",
          "The host tier keeps the cache in host memory when it leaves the GPU."),
    _fact("the cache", "What is the FP8 cache?|Does it support FP8?|What is FP8?|How do I use FP8?",
          "An FP8 cache halves the size of the MLA rows. Set kv_cache_config.dtype to fp8."),
    _fact("the cache", "What are KV events?|Explain KV events|How can a router follow the cache?",
          "KV events tell a router which blocks are in the cache."),
    _fact("the API", "Which API does it serve?|What is the API?|Can I use the OpenAI client?|Is it OpenAI compatible?",
          "It serves the OpenAI API, so the openai client works."),
    _fact("the API", "Which port does it use?|What is the default port?|Where does it listen?|What is the port?",
          "It listens on port 8000, unless you pass --port."),
    _fact("kernels", "Which kernels does it use?|Does it use Triton?|What are the kernels?|What is Triton for?",
          "It runs Triton kernels on GPUs and torch on CPUs."),
    _fact("the engine", "Does it use vLLM?|Which engine does it use?|Is it built on SGLang?|What is the engine?",
          "It has its own engine, built on torch, Triton and NCCL."),
]
# fmt: on
