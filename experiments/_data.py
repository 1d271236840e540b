"""Third-party data, which is never committed: from the directory RANKFILL_DATA, or else downloaded."""

import os
import sys
from pathlib import Path

import pooch

_GITHUB_URL = "https://raw.githubusercontent.com/"
_SET12_URL = _GITHUB_URL + "cszn/DnCNN/e93b27812d3ff523a3a79d19e5e50d233d7a8d0a/testsets/Set12/"
_BCPF_URL = _GITHUB_URL + "qbzhao/BCPF/b3bc04df53806928cfa28ad2671faed8baa709d2/TestImages/"
_TRACKS_URL = _GITHUB_URL + "jhh37/lrmf-datasets/17ca0d8981d7233e75e54a4544fa90c7a7b912c3/"
_PROTEINS_URL = _GITHUB_URL + "mucherino/mdjeep/3fd8e99ea1e71d023174647bf5ef1f29c611dc86/instances/0.1/test1/"

# The URL and SHA-256 digest of each file.
SOURCES = {
    # Hangzhou metro passenger flow, and the random numbers behind the published masks, from Xinyu Chen.
    "tensor/hangzhou.mat": (
        _GITHUB_URL
        + "xinychen/transdim/99a31275f12504f59b0c3d3debd50fea92b2e973/datasets/Hangzhou-data-set/tensor.mat",
        "55891c7e102a8352f3c8022f79bc588ae77a68625a565d79ed8aaadbf8e9202d",
    ),
    "tensor/hangzhou_random_tensor.mat": (
        _GITHUB_URL + "xinychen/tensor-learning/48d6751e0cfea51888f469f2efe8d19c1aa83920/"
        "datasets/Hangzhou-data-set/random_tensor.mat",
        "d2033639ad97c8091d399ff448e7eeaa5cfcad4315ca90f519723e9aeddcb630",
    ),
    # Feature tracks from Oxford's VGG and from Buchanan and Fitzgibbon, collected by Hong and Fitzgibbon
    # (2015).
    "sfm/dino_trimmed.mat": (
        _TRACKS_URL + "Dino_trimmed/dino_trimmed.mat",
        "fdd71d36e67a61d17c360c59d6fca277c99af98f3fba4d0c68d25aa2fb7d8780",
    ),
    "sfm/dino.mat": (
        _TRACKS_URL + "Dino/dino.mat",
        "1045c7aae5ee7d1f562ed28782585fd115c23ee78a928fee2e20941fdbc98ed4",
    ),
    "sfm/giraffe.mat": (
        _TRACKS_URL + "Giraffe/giraffe.mat",
        "eaa0095f23c62bb21cfa4cb8e43b48cfdeff127572a2e60756a64221060b1909",
    ),
    # Phasor angles, uploaded by wwang72 without provenance information.
    "pmu/angles.csv": (
        _GITHUB_URL + "wwang72/Synchrophasor-Compression-SVD-CE/0d565c4791508bf9d4d82b9f8513dbeb4bb81205/"
        "raw_data.csv",
        "28e7beb73016e197c22f3db7f05b4ab820a0e78654afcfb4f87fadf97506aa1b",
    ),
    # Distances below 6 Å between backbone atoms, from MDjeep (Mucherino and others) and the Protein Data
    # Bank.
    "edm/1crn.nmr": (
        _PROTEINS_URL + "1crn.nmr",
        "65bf874b65334c5184427a6344ed24d5637423c2d9ba208b1c8815de44f1b8b0",
    ),
    "edm/1mbn.nmr": (
        _PROTEINS_URL + "1mbn.nmr",
        "d67e3f565ae324dd61dc492f9573da9e71ed351ce135d3f21a4a2de3eddbe146",
    ),
    # Standard test images, for which no license is stated.
    "images/gray/cameraman.png": (
        _SET12_URL + "01.png",
        "079229e13faff0a262a9d3eb9a7fa60868203f9b8545de6fb75aadf6fbca4296",
    ),
    "images/gray/house.png": (
        _SET12_URL + "02.png",
        "576b2b3b6ff4d7e6c8ddccb0df645774f9b986c81219c28e16ba1935990a0b29",
    ),
    "images/gray/peppers.png": (
        _SET12_URL + "03.png",
        "92de94d7b8ef9e645546821150eff5c765d0d29666f9bc7d20b61063f35c3305",
    ),
    "images/gray/monarch.png": (
        _SET12_URL + "05.png",
        "1707ee6fd18fe7d55a1ac7a2cc8818b1e5d5c4a1d6974d8cd4acc9e0f11025fc",
    ),
    "images/gray/airplane.png": (
        _SET12_URL + "06.png",
        "02d125470b396b2c63fa428e65920a88e721d5558c54a5c0d25075c934bd0469",
    ),
    "images/gray/barbara.png": (
        _SET12_URL + "09.png",
        "764b8a2748cc7ad381cccc047c5e512cb528c197ba86adb83aa339e8932e66c0",
    ),
    "images/gray/boat.png": (
        _SET12_URL + "10.png",
        "18bea4de1634456f5791d16301863fc974401d144cd6afb86f09a6be4620fe54",
    ),
    "images/color/airplane.bmp": (
        _BCPF_URL + "airplane.bmp",
        "25604b592c8f5ff832f3dcf34482e78ccb30d58634ae04c76c81fa8ecc494b25",
    ),
    "images/color/barbara.bmp": (
        _BCPF_URL + "barbara.bmp",
        "ff971c0cf3ae729407d2595d2a65d82bddff10c9d0c791f58eef363019386162",
    ),
    "images/color/facade.bmp": (
        _BCPF_URL + "facade.bmp",
        "7cdfd30391e3d50cd4d839f7195bee4fdd9e4dae92368afb43bcad108a903036",
    ),
    "images/color/house.bmp": (
        _BCPF_URL + "house.bmp",
        "4374c3f14734d53d87494466b847d6f818d25303c544b7386634834992e9e405",
    ),
    "images/color/lena.bmp": (
        _BCPF_URL + "lena.bmp",
        "145f98a82289868954082d44a3f2c3a06c9d368b22da64f66111db30739d8d4e",
    ),
    "images/color/peppers.bmp": (
        _BCPF_URL + "peppers.bmp",
        "2dfb884e49ed5a0233cf74dcf6a3ca9ea3500380bfcbb56e4382b3c434c4e6a1",
    ),
}


def fetch_dataset(name: str) -> Path:
    """Return the path of dataset `name`. Raise OSError if it is neither local nor downloadable."""
    directory = os.environ.get("RANKFILL_DATA")
    if directory and Path(directory, name).is_file():
        return Path(directory, name)
    if name not in SOURCES:
        raise FileNotFoundError(name)
    url, sha256 = SOURCES[name]
    return Path(pooch.retrieve(url, sha256, path=pooch.os_cache("rankfill") / "data"))


def require_dataset(name: str, url: str = "") -> Path:
    """Call `fetch_dataset` and exit on failure. `url` is the source of a file that is not in `SOURCES`."""
    try:
        return fetch_dataset(name)
    except OSError:
        sys.exit(f"{name} is not in the directory RANKFILL_DATA: get it from {url or SOURCES[name][0]}")
