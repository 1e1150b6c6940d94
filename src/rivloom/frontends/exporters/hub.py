"""Models on the Hugging Face Hub: `hf:ORG/NAME`, or `hf:ORG/NAME/FILE.onnx` to choose a file.

No code from a repository is ever run.
"""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import onnx
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from rivloom.errors import Error, suggestion
from rivloom.frontends.exporters import llama
from rivloom.frontends.exporters.export import Export, foreign_code, require_size
from rivloom.frontends.exporters.pretrained import export_timm, export_transformer
from rivloom.frontends.extras import require_extra
from rivloom.options import Bindings
from rivloom.progress import task

PREFIX = "hf:"

_MAIN_FILES = ("onnx/model.onnx", "model.onnx")


def export_repository(name: str, bindings: Bindings) -> Export:
    parts = name.removeprefix(PREFIX).split("/")
    repository, chosen = "/".join(parts[:2]), "/".join(parts[2:])
    require_extra("hf", f"{PREFIX}ORG/NAME", "huggingface_hub")
    with task(f"Fetching {repository}"), foreign_code(f"{name}: cannot fetch it"):
        files = _listing(repository)
        has_config = llama.CONFIG in files and not chosen
        config = json.loads(_fetch(repository, llama.CONFIG).read_bytes()) if has_config else {}
        if not llama.is_llama(config) and (file := _onnx_file(name, files, chosen)):
            return Export(_fetch_onnx(repository, file, files), f"{PREFIX}{repository}/{file}")
    if llama.is_llama(config):
        return llama.export_decoder(fetch_checkpoint(name), name, bindings)
    is_timm = "architecture" in config and "model_type" not in config
    if is_timm and find_spec("timm") is None:
        raise Error(f"{name} is a timm model. Install that beside PyTorch: pip install timm")
    library = "timm" if is_timm else "transformers"
    require_extra("hf", f"{name}, which has no ONNX file,", "torch", library)
    with task("Exporting to ONNX"), foreign_code(f"{name}: {library} cannot run it"):
        model, notices = (export_timm if is_timm else export_transformer)(repository)
    return Export(model, name, notices)


def fetch_checkpoint(name: str, *others: str) -> Path:
    """A folder with a language model's weights, its configuration, and any of the `others`."""
    repository = name.removeprefix(PREFIX)
    require_extra("generate", name, "huggingface_hub")
    with task(f"Fetching {repository}"), foreign_code(f"{name}: cannot fetch it"):
        files, folder = _listing(repository), None
        if llama.CONFIG in files:
            folder = (config := _fetch(repository, llama.CONFIG)).parent
        if folder is None or not llama.is_llama(llama.read_json(config)):
            raise Error(f"{name} is no model of the types {', '.join(llama.ARCHITECTURES)}")
        for file in files:
            if file in others or re.fullmatch(r"model[^/]*\.safetensors", file):
                _fetch(repository, file)
    return folder


def fetch_any(name: str, wanted: Sequence[str]) -> dict[str, Path]:
    """Those of the files that the repository has."""
    repository = name.removeprefix(PREFIX)
    return {file: _fetch(repository, file) for file in _listing(repository) if file in wanted}


def _listing(repository: str) -> list[str]:
    """With `HF_HUB_OFFLINE`, of the files that are in the cache."""
    import huggingface_hub
    from huggingface_hub.constants import HF_HUB_OFFLINE

    if not HF_HUB_OFFLINE:
        return list(huggingface_hub.list_repo_files(repository))
    # With every file ignored, a snapshot that is only partly there will do.
    root = huggingface_hub.snapshot_download(repository, local_files_only=True, ignore_patterns="*")
    files = (path for path in Path(root).rglob("*") if path.is_file())
    return sorted(path.relative_to(root).as_posix() for path in files)


def _onnx_file(name: str, files: Sequence[str], chosen: str) -> str | None:
    """None if the model is to be exported."""
    found = [file for file in files if file.endswith(".onnx")]
    if chosen:
        if chosen not in found:
            raise Error(f"{name}: there is no such ONNX file. {suggestion(chosen, found)}")
        return chosen
    if main := [file for file in _MAIN_FILES if file in found] or (len(found) == 1 and found):
        return main[0]
    if "config.json" in files and any(file.endswith((".safetensors", ".bin")) for file in files):
        return None
    if found:
        raise Error(f"{name} has {len(found)} ONNX files. Choose one, as in {name}/{found[0]}.")
    raise Error(f"{name} has no ONNX file, and no model for transformers or timm")


def _fetch(repository: str, file: str) -> Path:
    import huggingface_hub

    return Path(huggingface_hub.hf_hub_download(repository, file))


def _fetch_onnx(repository: str, file: str, files: Sequence[str]) -> onnx.ModelProto:
    """With any external data inside it."""
    model = onnx.load_model_from_string(_fetch(repository, file).read_bytes())
    paths: dict[str, Path] = {}
    for tensor in filter(uses_external_data, model.graph.initializer):
        place = ExternalDataInfo(tensor)
        data_file = (Path(file).parent / place.location).as_posix()
        if data_file not in files:
            raise Error(f"{PREFIX}{repository} lacks {data_file!r}, the data of {file}")
        if data_file not in paths:
            paths[data_file] = _fetch(repository, data_file)
            require_size(PREFIX + repository, sum(path.stat().st_size for path in paths.values()))
        # The cache's files are links, which onnx's own loader does not follow.
        with paths[data_file].open("rb") as stream:
            stream.seek(place.offset or 0)
            tensor.raw_data = stream.read(place.length)
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")
    return model
