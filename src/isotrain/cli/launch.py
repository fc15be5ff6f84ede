"""`isotrain launch`. It also takes the common flags of `accelerate launch` and `torchrun`."""

import dataclasses
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer
from typer.core import TyperCommand

from isotrain import environment
from isotrain.errors import InputError, suggest
from isotrain.layout import Layout

if TYPE_CHECKING:
    from isotrain.config import Config, Launch
    from isotrain.launch import Hosts

T = TypeVar("T")
_USUAL_ID = "isotrain"
_BACKENDS = ["c10d", "static"]


class Command(TyperCommand):
    """What follows the script is the script's, and flags may be spelled with underscores."""

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        settings["context_settings"] = {
            "allow_interspersed_args": False,
            "token_normalize_func": lambda flag: flag.replace("_", "-"),
        }
        # Rich's table would cut the long names short.
        settings["rich_markup_mode"] = None
        super().__init__(*arguments, **settings)


def _option(*names: str, text: str = "", **more: Any) -> Any:
    """An option, which is left out of the help if it has no text."""
    return typer.Option(*names, help=text, hidden=not text, **more)


# fmt: off
def command(
    script: Annotated[list[str], typer.Argument(metavar="SCRIPT", help="With its own arguments.")],
    processes: Annotated[str | None, _option(
        "-n", "--nproc-per-node", text="Ranks on this host: a number, auto, gpu or cpu.",
        show_default="the config's, the layout's, or one a GPU")] = None,
    layout: Annotated[str | None, _option(
        "--layout", text="Such as dp=2,tp=2,zero=1, or auto.")] = None,
    precision: Annotated[str | None, _option(
        "--precision", "--mixed-precision", text="fp32, bf16, fp16 or fp8.")] = None,
    config: Annotated[Path | None, _option(
        "--config", "--config-file",
        text="A config of isotrain, Accelerate, DeepSpeed or Colossal-AI.")] = None,
    front_end: Annotated[str | None, _option(
        "--with", text="transformers: run the script's Trainer in the layout.")] = None,
    compiled: Annotated[bool, _option("--compile", text="Compile the model's blocks.")] = False,
    module: Annotated[bool, _option("-m", "--module", text="SCRIPT is a module.")] = False,
    no_python: Annotated[bool, _option("--no-python", text="SCRIPT is an executable.")] = False,
    no_fork: Annotated[bool, _option(
        "--no-fork", text="Give each rank a new interpreter, which is slower to start.")] = False,
    cpu: Annotated[bool, _option("--cpu", "--use-cpu", text="Leave the GPUs unused.")] = False,
    gpu_ids: Annotated[str | None, _option("--gpu-ids", text="The GPUs to use: 0,2.")] = None,
    threads: Annotated[int | None, _option(
        "--threads", "--num-cpu-threads-per-process", text="Threads a rank.", min=1,
        show_default="an equal share of the cores")] = None,
    max_restarts: Annotated[int | None, _option(
        "--max-restarts", text="Start again after a failure, this often.", min=0)] = None,
    timeout: Annotated[float | None, _option(
        "--timeout", text="Seconds to wait for a slow rank.", show_default="1800")] = None,
    grace: Annotated[float, _option(
        "--grace", text="Seconds for the ranks to save after SIGTERM.", min=0)] = 120,
    hosts: Annotated[str | None, _option(
        "--hosts", "--nnodes", "--num-machines",
        text="How many hosts: 2, or a range such as 1:4 for an elastic job.")] = None,
    rendezvous: Annotated[str | None, _option(
        "--rendezvous", "--rdzv-endpoint",
        text="HOST or HOST:PORT of the host at which they meet.")] = None,
    host_rank: Annotated[int | None, _option(
        "--host-rank", "--node-rank", "--machine-rank",
        text="This host's place, from 0.")] = None,
    rendezvous_options: Annotated[str | None, _option(
        "--rdzv-conf", text="torchelastic's options: join_timeout=900,...")] = None,
    total: Annotated[int | None, _option(
        "--num-processes", text="Ranks on all hosts together.", min=1)] = None,
    address: Annotated[str | None, _option(
        "--main-process-ip", "--master-addr", text="The rendezvous's host.")] = None,
    port: Annotated[int | None, _option(
        "--main-process-port", "--master-port", text="The rendezvous's port.")] = None,
    multi_gpu: Annotated[bool, _option("--multi-gpu", text="Use the GPUs.")] = False,
    accumulation: Annotated[int | None, _option(
        "--gradient-accumulation-steps", min=1,
        text="For isotrain.accelerate.")] = None,
    clipping: Annotated[float | None, _option(
        "--gradient-clipping", min=0, text="For isotrain.accelerate.")] = None,
    use_deepspeed: Annotated[bool, _option(
        "--use-deepspeed", text="zero=2, or --zero-stage.")] = False,
    use_fsdp: Annotated[bool, _option(
        "--use-fsdp", text="zero=3, or --fsdp-sharding-strategy.")] = False,
    zero_stage: Annotated[int | None, _option("--zero-stage")] = None,
    strategy: Annotated[str | None, _option("--fsdp-sharding-strategy")] = None,
    offload: Annotated[str | None, _option("--offload-optimizer-device")] = None,
    deepspeed_file: Annotated[Path | None, _option("--deepspeed-config-file")] = None,
    dynamo: Annotated[str | None, _option("--dynamo-backend")] = None,
    run_id: Annotated[str, _option("--rdzv-id")] = _USUAL_ID,
    rendezvous_kind: Annotated[str, _option("--rdzv-backend")] = "c10d",
    standalone: Annotated[bool, _option("--standalone")] = False,
    same_network: Annotated[bool, _option("--same-network")] = False,
    monitor_interval: Annotated[float | None, _option("--monitor-interval")] = None,
    quiet: Annotated[bool, _option("-q", "--quiet")] = False,
    debug: Annotated[bool, _option("--debug")] = False,
) -> None:
    """Start a job, on one host or many."""
    from isotrain import config as configs
    from isotrain.config import deepspeed
    from isotrain.integrations.script import command_with
    from isotrain.launch import JobFailed, launch, tuning
    from isotrain.launch.start import way_to_start
    from isotrain.runtime import host

    _exclusive({"--config": config, "--deepspeed-config-file": deepspeed_file})
    _exclusive({"-n": processes, "--num-processes": total})
    _exclusive({"--rendezvous": rendezvous, "--main-process-ip": address})
    _exclusive({"-m": module, "--no-python": no_python})
    _exclusive({"--with": front_end, "--no-python": no_python})
    _exclusive({"--cpu": cpu, "--multi-gpu": multi_gpu})
    _exclusive({"--use-deepspeed": use_deepspeed, "--use-fsdp": use_fsdp})
    _exclusive({"--standalone": standalone, "--hosts": hosts != "1" and hosts})
    if timeout is not None and not 0 < timeout < float("inf"):
        raise InputError(f"--timeout {timeout:g} is not valid: give a positive number of seconds.")
    settings = configs.load(config or deepspeed_file)
    if rendezvous:
        address, port = _endpoint(rendezvous, port)
    lone_address = address not in (None, "localhost", host.LOOPBACK) and address

    # A flag beats torchrun's variable for it.
    pet = _TorchrunVariables(environment.torchrun_flags())
    for kind in (rendezvous_kind, pet.text("rdzv_backend", None)):
        _choice("--rdzv-backend", kind or "c10d", _BACKENDS)
    standalone = (bool(pet.number("standalone", None)) and not hosts) or standalone
    hosts = pet.text("nnodes", "1" if standalone else hosts)
    if (endpoint := pet.text("rdzv_endpoint", None)) and not address:
        address, found = _endpoint(endpoint, None)
        port = _first(port, found)
    address, port = pet.text("master_addr", address), pet.number("master_port", port)
    place = _hosts(hosts, address, port, pet.number("node_rank", host_rank), settings.launch)
    options = _pairs(pet.text("rdzv_conf", rendezvous_options))
    name = pet.text("rdzv_id", None if run_id == _USUAL_ID else run_id) or place.name
    place = dataclasses.replace(place, name=name, options=options)
    processes = pet.text("nproc_per_node", str(place.share_of(total)) if total else processes)
    max_restarts = pet.number("max_restarts", max_restarts)
    module = bool(pet.number("module", module or None))
    no_python = bool(pet.number("no_python", no_python or None))
    if gpu_ids is not None:
        settings = _with_gpus(settings, gpu_ids)
    if use_deepspeed and clipping is None and settings.deepspeed is None:
        clipping = settings.loop.gradient_clipping or deepspeed.USUAL_CLIPPING

    variables = {
        "ISOTRAIN_DEVICE": "cpu" if cpu else "auto" if multi_gpu else None,
        "ISOTRAIN_TIMEOUT": timeout,
        "ISOTRAIN_COMPILE": _compiles(compiled, dynamo),
        "ISOTRAIN_GRADIENT_ACCUMULATION_STEPS": accumulation,
        "ISOTRAIN_GRADIENT_CLIPPING": clipping,
        "OMP_NUM_THREADS": threads,
    }
    env = {name: str(value) for name, value in variables.items() if value is not None}
    inert = {
        "--same-network": same_network,
        "--monitor-interval": monitor_interval,
        "--quiet": quiet,
        "--debug": debug,
        "--rdzv-conf": rendezvous_options and place.most == 1,
        f"the address {address} (add --hosts, or this job has only this host)": (
            place.most == 1 and lone_address
        ),
        "--multi-gpu (torch finds no GPU)": (
            multi_gpu and not tuning.gpu_count(environment.snapshot() | env)
        ),
    }
    if flags := [flag for flag, given in inert.items() if given] + pet.unread():
        print(f"isotrain: without effect here: {', '.join(flags)}", file=sys.stderr)

    sharding = _sharding(zero_stage, strategy, offload)
    default_stage = 3 if use_fsdp else 2 if use_deepspeed and not deepspeed_file else None
    words = ["-m", *script] if module else script
    start = way_to_start(words, "program" if no_python else "spawn" if no_fork else "fork")
    try:
        launch(
            words if front_end is None else command_with(front_end, words),
            processes,
            layout=_layout(layout, settings, sharding, default_stage),
            precision=precision,
            config=settings,
            env=env,
            max_restarts=max_restarts,
            grace=grace,
            hosts=place,
            start=start,
        )
    except JobFailed as failure:
        print(f"error: {failure}", file=sys.stderr)
        raise typer.Exit(failure.exit_code) from None
# fmt: on


@dataclasses.dataclass
class _TorchrunVariables:
    """Each method gives the flag's own value if there is one, and otherwise the variable's."""

    left: dict[str, str]

    def text(self, name: str, flag: str | None) -> str | None:
        return _first(flag, self.left.pop(name, None))

    def number(self, name: str, flag: int | None) -> int | None:
        self.left.pop(name, None)
        return environment.number(f"PET_{name.upper()}") if flag is None else flag

    def unread(self) -> list[str]:
        return [f"PET_{name.upper()}" for name in self.left]


def _first(flag: T | None, fallback: T | None) -> T | None:
    return fallback if flag is None else flag


def _exclusive(flags: dict[str, object]) -> None:
    if all(flags.values()):
        raise InputError(f"Give {' or '.join(flags)}, not both.")


def _choice(flag: str, value: str, valid: list[str]) -> str:
    if value.lower() not in valid:
        raise InputError(f"{flag} {value} is not supported. {suggest(value.lower(), valid)}")
    return value.lower()


def _endpoint(text: str, port: int | None) -> tuple[str, int | None]:
    if not (found := re.fullmatch(r"(?:\[([\w:.%]+)\]|([\w.-]+))(?::(\d{1,5}))?", text.strip())):
        raise InputError(f"Cannot read --rendezvous {text}. Write HOST, HOST:PORT or [IPV6]:PORT.")
    return found[1] or found[2], int(found[3]) if found[3] else port


def _hosts(
    count: str | None, address: str | None, port: int | None, rank: int | None, saved: "Launch"
) -> "Hosts":
    from isotrain.launch import Hosts

    # A config for one host says nothing against a scheduler that has started several launchers.
    count = count or (str(saved.hosts) if (saved.hosts or 1) > 1 else None)
    address = address or (saved.main_address if count else None)
    if not (count and address) and count != "1" and (task := _scheduled_task()):
        count, rank = count or str(task.most), _first(rank, task.rank)
        address, port = address or task.address, _first(port, task.port)
    count = count or "1"
    if not (found := re.fullmatch(r"(\d{1,5})(?::(\d{1,5}))?", count.strip())):
        raise InputError(f"Cannot read --hosts {count}. Give a count such as 2, or a range: 1:4.")
    most = int(found[2] or found[1])
    return Hosts(
        fewest=int(found[1]),
        most=most,
        address=address or saved.main_address,
        port=_first(port, saved.main_port),
        rank=_first(rank, saved.host_rank if most > 1 else None),
    )


def _scheduled_task() -> "Hosts | None":
    """The hosts of a job in which srun, mpirun or an operator starts a launcher on each."""
    from isotrain.launch import Hosts

    if (member := environment.membership()).size == 1:
        return None
    if member.knows_host and member.local_size > 1:
        raise InputError(
            f"{member.launcher} has started {member.local_size} tasks on this host, and each would "
            "launch ranks of its own. Start one task a host, or run the script with `python` in "
            "each task. For separate jobs, pass --standalone."
        )
    from isotrain.runtime.rendezvous import rendezvous_address

    address, port = rendezvous_address(member)
    count = member.size
    return Hosts(fewest=count, most=count, address=address, port=port, rank=member.rank)


def _pairs(text: str | None) -> dict[str, int]:
    pairs = {}
    for entry in filter(None, (part.strip() for part in re.split("[,;]", text or ""))):
        if not (found := re.fullmatch(r"(\w+) *= *(\d{1,9})", entry)):
            raise InputError(f"Cannot read {entry!r} in --rdzv-conf. Write key=number,key=number.")
        pairs[found[1]] = int(found[2])
    return pairs


def _with_gpus(settings: "Config", text: str) -> "Config":
    from isotrain.config import document, native

    try:
        ids = native.read_gpu_ids(document.Node(text, Path()))
    except InputError:
        raise InputError(
            f"Cannot read --gpu-ids {text}. Give numbers with commas, or all."
        ) from None
    return dataclasses.replace(settings, launch=dataclasses.replace(settings.launch, gpu_ids=ids))


def _compiles(flag: bool, backend: str | None) -> int | None:
    if backend is None:
        return 1 if flag else None
    return int(_choice("--dynamo-backend", backend, ["no", "inductor"]) == "inductor" or flag)


def _sharding(stage: int | None, strategy: str | None, offload: str | None) -> dict[str, Any]:
    """The layout keys that DeepSpeed's and FSDP's flags stand for."""
    from isotrain.config import accelerate, deepspeed

    _exclusive({"--zero-stage": stage is not None, "--fsdp-sharding-strategy": strategy})
    if strategy is not None:
        stages = {name.lower(): n for name, n in accelerate.ZERO_OF.items() if "HYBRID" not in name}
        stages |= {str(number): n for number, n in enumerate(stages.values(), 1)}
        stage = stages[_choice("--fsdp-sharding-strategy", strategy, list(stages))]
    if offload is not None:
        offload = _choice("--offload-optimizer-device", offload, list(deepspeed.OFFLOAD))
    keys = {"zero": stage, "offload": offload and deepspeed.OFFLOAD[offload]}
    return {key: value for key, value in keys.items() if value is not None}


def _layout(
    text: str | None, settings: "Config", keys: dict[str, Any], default_stage: int | None
) -> Layout | None:
    """`--layout`, with what the other frameworks' flags add to it."""
    if not keys and default_stage is None:
        return Layout.parse(text) if text else None
    base = Layout.parse(text or environment.setting("layout") or settings.layout or Layout())
    for key, value in keys.items():
        if text and getattr(base, key) not in (value, getattr(Layout(), key)):
            raise InputError(
                f"--layout has {key}={getattr(base, key)}, but a flag asks for {value}."
            )
    return dataclasses.replace(base, **{"zero": _first(base.zero, default_stage), **keys})
