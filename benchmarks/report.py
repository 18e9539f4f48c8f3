"""Turns results into tables and a chart."""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from statistics import geometric_mean

from matplotlib.figure import Figure
from PIL import Image

from suites import PROGRAM_SUITES, SWEEPS, label, label_of_row, lacking, missing_from
from workloads import GEMM_SUITES, OURS

_EAGER_ONLY = {each.name: each.eager_only for suite in GEMM_SUITES.values() for each in suite}


def _table(header: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    lines = [list(header), ["---" for _ in header], *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def peer_of(row: dict, mode: str) -> str:
    """torch's fastest contender. Only our tuned one competes with torch's autotuning."""
    times = row["microseconds"]
    peers = [
        name
        for name in times
        if name not in OURS and (mode == "tuned" or not name.startswith("max-autotune"))
    ]
    return min(peers, key=times.get)


def speedup(row: dict, mode: str) -> float:
    return row["microseconds"][peer_of(row, mode)] / row["microseconds"][mode]


def mean(rows: list[dict], mode: str) -> float:
    return geometric_mean(speedup(row, mode) for row in rows)


def with_compiled_peer(rows: list[dict]) -> list[dict]:
    return [row for row in rows if "torch.compile" in row["microseconds"]]


def _gemm_table(rows: list[dict], groups: dict[str, list[dict]]) -> str:
    def cells() -> Iterator[list[object]]:
        for row in rows:
            times, pairs = row["microseconds"], []
            for mode in OURS:
                peer = peer_of(row, mode)
                name = _EAGER_ONLY[row["workload"]] or peer
                pairs += [
                    f"{times[peer]:.1f} ({name})",
                    f"{times[mode]:.1f} ({speedup(row, mode):.2f}x)",
                ]
            yield [row["workload"], row["size"], *pairs, row["choice"]]
        for name, group in groups.items():
            untuned, tuned = (f"**{mean(group, mode):.2f}x**" for mode in OURS)
            yield [f"**Geometric mean{name}**", "", "", untuned, "", tuned, ""]

    header = [
        "Workload",
        "M, N, K",
        "Untuned peer, µs",
        "Untuned",
        "Tuned peer, µs",
        "Tuned",
        "Choice",
    ]
    return _table(header, cells())


def _gemms(rows: list[dict]) -> str:
    if not (compiled := with_compiled_peer(rows)):
        return _gemm_table(rows, {"": rows})
    halves = [row for row in compiled if not row["fp8"]]
    text = _gemm_table(compiled, {"": compiled, ", bf16 rows": halves})
    if others := [row for row in rows if row not in compiled]:
        text += "\n\nThese rows have only an eager peer, and are in no mean.\n\n"
        text += _gemm_table(others, {})
    return text


def _relative(row: dict, mode: str) -> str:
    """Our time, and our speed relative to the fastest peer."""
    if mode not in row["microseconds"]:
        return ""
    return f"{row['microseconds'][mode]:.1f} ({lead(row, mode):.2f}x)"


def lead(row: dict, mode: str = "untuned") -> float:
    """Over the fastest of all the peers, autotuned or not."""
    return row["microseconds"][peer_of(row, "tuned")] / row["microseconds"][mode]


def mean_lead(suite: str, rows: list[dict], mode: str = "untuned") -> float | None:
    """Of the rows that are in bf16 and have every peer."""
    measured = [row for row in rows if mode in row["microseconds"] and "f32" not in row["workload"]]
    counted = [row for row in measured if set(lacking(suite, row)) <= set(OURS)]
    return geometric_mean(lead(row, mode) for row in counted) if counted else None


def _mean_cell(suite: str, rows: list[dict], mode: str) -> str:
    return f"**{mean:.2f}x**" if (mean := mean_lead(suite, rows, mode)) else ""


def _peer_cells(row: dict, peers: Iterable[str]) -> list[str]:
    times = row["microseconds"]
    return [f"{times[name]:.1f}" if name in times else "" for name in peers]


def _whole_models(suite: str, rows: list[dict]) -> str:
    peers = [name for name in PROGRAM_SUITES[suite][0].contenders if name not in OURS]

    def peaks(row: dict) -> str:
        named = [row["peak_bytes"].get(name) for name in ("untuned", "torch.compile")]
        return " / ".join(f"{peak / 2**30:.2f}" if peak else "?" for peak in named)

    cells = [
        [
            row["workload"],
            row["size"],
            *_peer_cells(row, peers),
            _relative(row, "untuned"),
            peaks(row),
        ]
        for row in rows
    ]
    cells.append(
        [
            "**Geometric mean, bf16 rows**",
            *[""] * (len(peers) + 1),
            _mean_cell(suite, rows, "untuned"),
            "",
        ]
    )
    return _table(
        ["Model, µs", "Batch x length", *peers, "Untuned", "Peak GiB, ours / torch.compile"], cells
    )


def bandwidth_share(row: dict) -> float:
    return row["moved_bytes"] / row["microseconds"]["untuned"] / row["bytes_per_microsecond"]


def _row_kernels(rows: list[dict]) -> str:
    peers = ["eager", "torch.compile"]
    cells = (
        [
            row["workload"],
            row["size"],
            f"{row['moved_bytes'] / 1e6:.0f}",
            *_peer_cells(row, peers),
            _relative(row, "untuned"),
            f"{bandwidth_share(row):.0%} of {row['bytes_per_microsecond'] / 1e6:.2f} TB/s",
        ]
        for row in rows
    )
    return _table(["Rows, µs", "Shape", "MB moved", *peers, "Untuned", "Bandwidth"], cells)


def _kernels(suite: str, titles: list[str], rows: list[dict]) -> str:
    peers = [name for name in PROGRAM_SUITES[suite][0].contenders if name not in OURS]
    cells = [
        [
            row["workload"],
            row["size"],
            *_peer_cells(row, peers),
            *(_relative(row, mode) for mode in OURS),
            "; ".join(x.split(": ")[1] for x in row["operations"].get("tuned", ())),
        ]
        for row in rows
    ]
    means = (_mean_cell(suite, rows, mode) for mode in OURS)
    cells.append(["**Geometric mean**", *[""] * (len(peers) + 1), *means, ""])
    return _table([*titles, *peers, "Untuned", "Tuned", "Choice"], cells)


def sweep_line(row: dict) -> str:
    """A row as it is printed when it has been measured, or its kernels when they have been."""
    if "kernels" in row:
        lines = (
            f"  {name:14}{time:9.1f} µs {count:3} x {kernel[:80]}"
            for name, kernels in row["kernels"].items()
            if name != "eager"
            for kernel, (count, time) in list(kernels.items())[:8]
        )
        return "\n".join([label_of_row(row), *lines])
    times = ", ".join(f"{name} {time:.1f}" for name, time in row["microseconds"].items())
    line = f"{label_of_row(row)}: {times} µs" + " by the wall clock" * ("by_wall_clock" in row)
    if seconds := row.get("cold_seconds"):
        line += f"; cold {', '.join(f'{name} {time}' for name, time in seconds.items())} s"
    return f"{lead(row):5.2f}x  {line}" if _has_peer(row) else line


def _has_peer(row: dict) -> bool:
    return not set(row["microseconds"]) <= set(OURS)


def sweep_verdict(rows: list[dict]) -> str:
    if not (rows := list(filter(_has_peer, rows))):
        return "No row has a peer."
    worst = min(rows, key=lead)
    text = (
        f"Geometric mean of {len(rows)} rows: {geometric_mean(map(lead, rows)):.2f}x. "
        f"The worst is {label_of_row(worst)}, at {lead(worst):.2f}x."
    )
    if colds := [x for row in rows if "torch.compile" in (x := row.get("cold_seconds", ()))]:
        ratio = geometric_mean(x["untuned"] / x["torch.compile"] for x in colds)
        text += f" Our cold first call takes {ratio:.2f} times as long as torch.compile's."
    return text


def _sweep(suite: str, rows: list[dict]) -> str:
    peers = sorted({name for row in rows for name in row["microseconds"]} - set(OURS))
    has_cold = any("cold_seconds" in row for row in rows)

    def cells(row: dict) -> list[str]:
        name = row["workload"] + ", by the wall clock" * ("by_wall_clock" in row)
        ours = _relative(row, "untuned") if _has_peer(row) else row["microseconds"]["untuned"]
        cold = [str(row.get("cold_seconds", {}).get(x, "?")) for x in ("untuned", "torch.compile")]
        return [name, row["size"], *_peer_cells(row, peers), ours, *[" / ".join(cold)] * has_cold]

    header = ["Program, µs", "Size", *peers, "Untuned"]
    header += ["Cold first call in s, ours / torch.compile"] * has_cold
    verdict = sweep_verdict([row for row in rows if not lacking(suite, row)])
    return f"{_table(header, map(cells, rows))}\n\n{verdict}"


def _beside_peers(title: str, rows: list[dict]) -> str:
    """`title` heads the rows' sizes."""
    peers = [*dict.fromkeys(x for row in rows for x in row["microseconds"] if x not in OURS)]
    has_memory = "peak_mib" in rows[0]

    def memory(row: dict) -> str:
        return " / ".join(
            f"{peak} ({row['imports_mib'][x]})" for x, peak in row["peak_mib"].items()
        )

    def cells(row: dict) -> list[object]:
        ours = _relative(row, "untuned") if _has_peer(row) else row["microseconds"]["untuned"]
        times = [row["workload"], row["size"], *_peer_cells(row, peers), ours]
        return [*times, memory(row)] if has_memory else times

    header = ["Workload, µs", title, *peers, "Ours"]
    header += ["Peak MiB (of it, imports), ours / the peer's"] * has_memory
    if title != "Threads":
        return f"{_table(header, map(cells, rows))}\n\n{sweep_verdict(rows)}"
    most = max(row["size"] for row in rows)
    verdict = sweep_verdict([row for row in rows if row["size"] == most])
    return f"{_table(header, map(cells, rows))}\n\nOn {most} threads: {verdict}"


_MODEL_SUITES = ("forward", "decode", "other-models", "vision", "expert-models")
_KERNEL_TITLES = {
    "attention": ["Attention, µs", "Batch, heads/KV heads, queries x keys, size"],
    "convolutions": ["Convolution, µs", "Batch, in, out, size, window, stride"],
    "experts": ["Hidden, inner, experts, top; µs", "Tokens"],
    "int4": ["Weights, µs", "M, N, K"],
}
_LAYOUTS = {
    **{name: partial(_whole_models, name) for name in _MODEL_SUITES},
    **{name: partial(_kernels, name, titles) for name, titles in _KERNEL_TITLES.items()},
    **{name: partial(_sweep, name) for name in (*SWEEPS, "draw")},
    "rows": _row_kernels,
    "serving": partial(_beside_peers, "New tokens"),
    **dict.fromkeys(
        ["paged-attention", "8-bit", "8-bit-models", "hybrids", "sm80", "sm80-attention"],
        partial(_beside_peers, "Size"),
    ),
    **dict.fromkeys(
        ["cpu-models", "cpu-generation", "cpu-torch"], partial(_beside_peers, "Threads")
    ),
}


def _models(rows: list[dict]) -> str:
    times = _table(
        ["Model, µs", *rows[0]["microseconds"], "Outside our kernels", "Matmuls offloaded"],
        (
            [
                row["model"],
                *(f"{time:.0f}" for time in row["microseconds"].values()),
                f"{row['share_outside']:.0%}",
                f"{row['offloaded']} of {row['matmuls']}",
            ]
            for row in rows
        ),
    )
    compiling = ([row["model"], *row["compile_seconds"].values()] for row in rows)
    return f"{times}\n\n{_table(['Compiling, s', *rows[0]['compile_seconds']], compiling)}"


def _overheads(rows: list[dict]) -> str:
    return _table(
        ["Measure", "Result"], ([r["measure"], f"{r['value']:g} {r['unit']}".strip()] for r in rows)
    )


# For the project's README: what each suite measures, and its strongest peer.
_HEADLINES = {
    "forward": ("BERT, ViT, Whisper and Llama, which we tuned for", "torch, with `max-autotune`"),
    "draw": ("Models drawn at random", "`torch.compile`"),
    "between": ("Small graphs from between the matmuls", "torch eager or `torch.compile`"),
    "8-bit": ("Matmuls with FP8 and int8 activations", "vLLM's kernels, DeepGEMM, cuBLASLt"),
    "serving": ("Generation: Qwen3-0.6B in bf16, Llama-3-8B in bf16 and FP8", "vLLM"),
    "cpu-models": ("ONNX models on two CPU cores, f32 and int8", "onnxruntime"),
    "cpu-generation": ("SmolLM2-135M on two CPU cores, 16 to 4 bits", "llama.cpp"),
}


def summary(results: dict) -> str:
    """The table in the project's README. It counts the rows that have every peer."""

    def cells(name: str) -> list[object]:
        rows = [row for row in results[name]["rows"] if not lacking(name, row)]
        if name.startswith("cpu-"):
            rows = [row for row in rows if row["size"] > 1]
        leads = list(map(lead, rows))
        return [*_HEADLINES[name], len(rows), f"{geometric_mean(leads):.2f}x", f"{min(leads):.2f}x"]

    return _table(["Workload", "Peer", "Rows", "Our speed", "Worst"], map(cells, _HEADLINES))


def tables(results: dict) -> str:
    sections = ["# Benchmark results\n\n`benchmarks/run.py` writes this page."]
    for name, suite in results.items():
        if not (rows := suite["rows"]):
            continue
        other = _gemms if name in GEMM_SUITES else _models if name == "models" else _overheads
        layout = _LAYOUTS.get(name, other)
        seed = f" The seed is {suite['seed']}." if "seed" in suite else ""
        sections.append(f"## {name}\n\n{suite['machine']}.{seed}\n\n{layout(rows)}")
        if earlier := sorted({peer for row in rows for peer in row.get("earlier", ())}):
            sections.append(f"Some times of {' and of '.join(earlier)} are from an earlier run.")
        if missing := missing_from(name, rows):
            listed = "; ".join(map(label, missing))
            if name in SWEEPS:
                sections.append(f"Not measured, or failed: {len(missing)} of its rows.")
            elif name in _LAYOUTS:
                sections.append(f"Incomplete: {listed}. A row that lacks a peer is in no mean.")
            else:
                sections.append(f"Not measured, and so not in the means: {listed}.")
    return "\n\n".join(sections) + "\n"


def chart(suite: dict, path: Path) -> None:
    rows = with_compiled_peer(suite["rows"])
    figure = Figure((9, 1.5 + 0.32 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for mode, offset, colour in (("untuned", -0.2, "#9ecae1"), ("tuned", 0.2, "#2171b5")):
        bars = axes.barh(
            [index + offset for index in range(len(rows))],
            [speedup(row, mode) for row in rows],
            0.4,
            color=colour,
            label=f"{mode}: {mean(rows, mode):.2f}x on geometric mean of these rows",
        )
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=7)
    labels = [f"{row['workload']}  ({row['size']})" for row in rows]
    axes.set_yticks(range(len(rows)), labels, fontsize=8)
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(
        "Speed relative to torch's fastest: untuned without max-autotune, tuned with it"
    )
    figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize=9)
    figure.suptitle(suite["machine"], fontsize=8)
    figure.savefig(path, dpi=100)
    # A palette makes the file a quarter of the size.
    Image.open(path).convert("RGB").quantize(32, Image.Quantize.FASTOCTREE).save(
        path, optimize=True
    )
