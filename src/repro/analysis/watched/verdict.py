"""The few lines at the top of a watched run's report."""

from collections.abc import Sequence

from repro.analysis import units
from repro.analysis.watched.loaders import fronts, shown
from repro.records import Finding, Trial

# With fewer batches than this, the absence of a finding says nothing.
_ENOUGH = 5


def _named(finding: Finding) -> str:
    return finding.cause + f" ({finding.culprit})" * bool(finding.culprit)


def _verdict(trial: Trial, findings: Sequence[Finding], attached: bool) -> str:
    running = trial.exit_code is None
    if not shown(trial):
        unseen = "No loader was seen" + " yet" * running + ", so none was judged. "
        if findings:
            return f"{unseen}The processes show {', '.join(map(_named, findings))}."
        if attached:
            return unseen + "PyTorch's, MONAI's, TorchIO's and batchgenerators' loaders are seen."
        return unseen + (
            "No Python process loaded the probe: it needs Python 3.9 or newer, without -I, -E or "
            "-S, and with PYTHONPATH kept. In a container or a Slurm job, run repro watch inside."
        )
    if findings:
        others = ", ".join(dict.fromkeys(map(_named, findings[1:])))
        return f"{_named(findings[0])}." + f" Also: {others}." * bool(others)
    batches = sum(one.total.batches for one in shown(trial))
    if batches < _ENOUGH:
        return f"Too little was seen to judge: {batches} of the {_ENOUGH} batches that it takes."
    so_far = " so far" if running else "" if trial.outcome == "finished" else " up to the end"
    return f"No fault was found in the data loading{so_far}."


def _waiting(trial: Trial) -> str:
    if not (longest := fronts(trial, 1)):
        return ""
    [one], total = longest, longest[0].total
    who = "A background thread" if one.loader.inner else "The script"
    epochs = one.loader.epoch_count or 0
    return (
        f"{who} waited {units.seconds(total.wait_s)} of the {units.seconds(total.duration_s)} that "
        f"it spent on loader {one.number} ({units.percent(one.waiting)}), over "
        f"{total.batches:,} batches"
        + (f" in {epochs:,} epochs of about {units.seconds(one.epoch_s)}." if epochs > 1 else ".")
    )


def _stall(trial: Trial) -> str:
    longest = max(shown(trial), key=lambda one: one.loader.waiting_s or 0, default=None)
    if not longest or (wait_s := longest.loader.waiting_s or 0) < 1:
        return ""
    return f" The last wait on loader {longest.number} got no batch in {units.seconds(wait_s)}."


def _memory(trial: Trial) -> str:
    if not (peak := trial.peak):
        return ""
    rss_bytes = max((sample.rss_sum_bytes for sample in trial.samples), default=0)
    overstated = f" Summed RSS, which counts shared pages again, says {units.size(rss_bytes)}."
    line = f"{units.size(peak.pss_bytes)} at the highest reading, over all processes."
    largest = max((u.anon_bytes or 0 for s in trial.samples for u in s.each.values()), default=0)
    if largest > 1.1 * peak.pss_bytes:
        return f"{line} Between readings, one process alone reached {units.size(largest)}."
    return line + overstated * (rss_bytes > 1.3 * peak.pss_bytes and bool(trial.loaders))


def _end(trial: Trial) -> str:
    after, failure = units.seconds(round(trial.duration_s, 1)), trial.failure
    if trial.exit_code is None:
        return f"Not yet. The command was still running after {after}, when this was saved."
    if not failure:
        return ""
    if trial.outcome != "failed":
        how = "Killed" if trial.outcome == "killed" else "Stopped"
        return f"{how} by {failure.signal} after {after}."
    raised = f" It raised {failure.kind}." * bool(failure.frames)
    return f"The command failed after {after}, with exit code {trial.exit_code}.{raised}"


def summary(trial: Trial, findings: Sequence[Finding], attached: bool) -> dict[str, str]:
    """`attached` is whether any process loaded the probe."""
    lines = {
        "Verdict": _verdict(trial, findings, attached),
        "Evidence": findings[0].evidence if findings else "",
        "Fix": findings[0].advice if findings else "",
        "Waiting": (_waiting(trial) + _stall(trial)).strip(),
        "Memory": _memory(trial),
        "End": _end(trial),
    }
    return {label: line for label, line in lines.items() if line}


def limits(trial: Trial) -> list[str]:
    has_gpu = any(sample.gpu_percent is not None for sample in trial.samples)
    lines = [
        "A step is all that the script does between two batches. A GPU works on while the script "
        "waits for a batch, so a short wait may cost nothing.",
        "PSS is costly to read, so it is read seldom, and a brief peak can fall between readings.",
        "GPU use is not available: no NVIDIA GPU reported it." * (not has_gpu),
        f"{trial.loaders_left_out:,} brief loaders are left out." * bool(trial.loaders_left_out),
    ]
    return [line for line in lines if line]
