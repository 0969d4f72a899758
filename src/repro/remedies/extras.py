"""The command that adds an extra, from the place that this copy was installed from."""

import json
import shlex
from importlib import metadata
from urllib.parse import urlparse
from urllib.request import url2pathname


def missing(module: str | None, extra: str) -> str:
    """loader-repro is not on PyPI, so its name alone could fetch a stranger's package."""
    records = (
        one.read_text("direct_url.json") for one in metadata.distributions(name="loader-repro")
    )
    match json.loads(next(records, None) or "{}"):
        case {"url": url, "dir_info": {"editable": True}}:
            words = ["-e", f"{url2pathname(urlparse(url).path)}[{extra}]"]
        case {"url": url, "vcs_info": {"vcs": vcs, "commit_id": commit}}:
            # The pip that comes with Python 3.11 refuses such a URL without a host.
            url = url.replace("file:///", "file://localhost/")
            words = [f"loader-repro[{extra}] @ {vcs}+{url}@{commit}"]
        case {"url": url}:
            words = [f"loader-repro[{extra}] @ {url}"]
        case _:
            return f"{module} is missing. In a clone of loader-repro, run: pip install '.[{extra}]'"
    return f"{module} is missing. Run: pip install {shlex.join(words)}"
