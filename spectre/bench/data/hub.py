"""Fetches a data set's files from the Hugging Face hub, or from its cache when offline."""

import contextlib
from functools import partial
from pathlib import Path

from spectre.bench.data.workload import DataError

# A repository, a commit and files. With a commit, a seed draws the same prompts after the data set is edited.
_SHAREGPT = "anon8231489123/ShareGPT_Vicuna_unfiltered", "192ab2185289094fc556ec8ce5ce1e8e587154ca"
_GSM8K = "openai/gsm8k", "740312add88f781978c0658806c59bc2815b9866"
_MRCR = [f"{n}needle/{n}needle_{part}.parquet" for n in (2, 4, 8) for part in (0, 1)]
HUB_FILES = {
    "sharegpt": (*_SHAREGPT, ["ShareGPT_V3_unfiltered_cleaned_split.json"]),
    "longbench": ("zai-org/LongBench", "5e628be450b7e67fb7ae6e201bd6d8f7056f7672", ["data.zip"]),
    "longbench-v2": ("zai-org/LongBench-v2", "2b48e494f2c7a2f0af81aae178e05c7e1dde0fe9", ["data.json"]),
    "mrcr": ("openai/mrcr", "f4c69fae7cf81f7ca26b9fee34b392a50f6b8a1d", _MRCR),
    "gsm8k": (*_GSM8K, ["main/test-00000-of-00001.parquet"]),
    "math500": ("HuggingFaceH4/MATH-500", "6e4ed1a2a79af7d8630a6b768ec859cb5af4d3be", ["test.jsonl"]),
}
_ELSEWHERE = {"spec-bench": "data/spec_bench/question.jsonl from github.com/hemingkx/Spec-Bench"}
_PROBE_TIMEOUT_S = 5


def fetch(dataset: str) -> list[Path]:
    if dataset not in HUB_FILES:
        raise DataError(f"{dataset}: give {_ELSEWHERE.get(dataset, 'your own file')} as --dataset-path")
    import huggingface_hub as hub

    repository, revision, names = HUB_FILES[dataset]
    download = partial(hub.hf_hub_download, repository, repo_type="dataset", revision=revision)
    # The client's errors come from whichever HTTP library its version uses, and share no base class.
    try:
        # A download retries for a long time before it gives up, so ask once first.
        url = hub.hf_hub_url(repository, names[0], repo_type="dataset", revision=revision)
        hub.get_hf_file_metadata(url, timeout=_PROBE_TIMEOUT_S)
        return [Path(download(name)) for name in names]
    except Exception as error:
        status = getattr(getattr(error, "response", None), "status_code", None)
        cause = f"HTTP {status}" if status else " ".join(str(error).split()) or type(error).__name__
    with contextlib.suppress(FileNotFoundError):
        return [Path(download(name, local_files_only=True)) for name in names]
    files = names[0] if len(names) == 1 else f"{names[0]} or any of its siblings"
    raise DataError(
        f"{dataset}: {hub.constants.ENDPOINT} is offline or refuses ({cause}), and no copy is cached; "
        f"download {files} from the data set {repository} and give it as --dataset-path"
    )
