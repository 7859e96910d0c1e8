"""The C++ library and srdeploy-run, under AddressSanitizer and UBSan.

ONNX Runtime is built in where CMAKE_PREFIX_PATH leads to it.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import srdeploy
from srdeploy.media.frames import to_frame
from tests.support import Small, levels_apart, photo, pixels

ROOT = Path(__file__).parents[2]
pytestmark = [
    pytest.mark.skipif(not shutil.which("cmake"), reason="CMake is not installed"),
    pytest.mark.xdist_group("cpp"),
]


def run(*command, code=0, **options):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    leaks = f"suppressions={Path(__file__).with_name('leaks.txt')}:print_suppressions=0"
    # OpenVINO's TBB otherwise loads its plug-ins in a way that AddressSanitizer refuses.
    environment = os.environ | {"PATH": path, "LSAN_OPTIONS": leaks, "TBB_ENABLE_SANITIZERS": "1"}
    result = subprocess.run(
        list(map(str, command)), capture_output=True, env=environment, **options
    )
    assert result.returncode == code, result.stdout[-2000:] + result.stderr[-4000:]
    return result


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    folder = tmp_path_factory.mktemp("build")
    flags = ["-DCMAKE_BUILD_TYPE=None", "-DSRDEPLOY_SANITIZE=ON", "-DSRDEPLOY_TESTS=ON"]
    found = run("cmake", "-S", ROOT / "engines", "-B", folder, *flags).stdout.decode()
    (folder / "backends").write_text(re.search("srdeploy backends: (.*)", found)[1])
    run("cmake", "--build", folder, "-j2")
    return folder


@pytest.fixture(params=["openvino", "onnxruntime"])
def program(request, build):
    if request.param not in (build / "backends").read_text():
        assert not os.environ.get("SRDEPLOY_ALL_BACKENDS")
        pytest.skip(f"CMake did not find {request.param}")
    return build / "srdeploy-run", "--backend", request.param


@pytest.fixture(scope="module")
def bundle(small_engine, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    Image.fromarray(photo(96, 128)).save(folder / "a.png")
    return srdeploy.bundle(small_engine, folder / "bundle", data=folder)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def in_python(engine, picture):
    with srdeploy.load(engine) as loaded:
        return loaded.upscale(picture)


@pytest.mark.parametrize(
    ("height", "width", "tile"), [(1, 1, 0), (53, 37, 0), (53, 37, 8), (9, 70, 21)]
)
def test_a_png_is_within_one_level_of_python(program, bundle, small_engine, height, width, tile):
    Image.fromarray(picture := pixels(height, width, 3)).save("in.png")
    run(*program, bundle, "in.png", "out.png", "--tile", tile)
    assert levels_apart(np.asarray(Image.open("out.png")), in_python(small_engine, picture)) <= 1


def test_red_and_blue_keep_their_order(program, bundle, small_engine):
    picture = np.full((7, 5, 3), (255, 0, 0), np.uint8)
    picture[:, 3:] = (0, 0, 255)
    frames = picture[..., ::-1].tobytes() * 2
    output = run(
        *program, bundle, "--pipe", "--size", "5x7", "--format", "bgr8", input=frames
    ).stdout
    for found in np.frombuffer(output, np.uint8).reshape(2, 14, 10, 3):
        np.testing.assert_array_equal(found[..., ::-1], in_python(small_engine, picture))


def test_nv12_in_tiles_equals_python(program, bundle):
    export = srdeploy.export(Small(), io="nv12")
    with srdeploy.load(srdeploy.build_engine(export, backend="openvino")) as engine:
        frame = to_frame(photo(46, 60), engine.spec)[None]
        expected = engine.run(frame)
    options = ["--pipe", "--size", "60x46", "--format", "nv12", "--tile", 12]
    output = run(*program, bundle, *options, input=frame.tobytes()).stdout
    assert levels_apart(np.frombuffer(output, np.uint8).reshape(expected.shape), expected) <= 1


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_a_bundle_proves_its_quality(program, small_export, bundle, precision):
    engine = srdeploy.build_engine(small_export, precision, backend="openvino")
    (pictures := Path("pictures")).mkdir()
    shutil.copy(bundle.parent / "a.png", pictures)
    srdeploy.bundle(engine, "bundle", data=pictures)
    for form in ("rgb8", "bgr8", "nv12"):
        assert run(*program, "bundle", "--verify", "--format", form).stdout.startswith(b"PASS")
    edit(lambda manifest: manifest.update(min_agreement_db=99))
    assert run(*program, "bundle", "--verify", code=1).stdout.startswith(b"FAIL")


def edit(change):
    manifest = json.loads(Path("bundle/manifest.json").read_text())
    change(manifest)
    Path("bundle/manifest.json").write_text(json.dumps(manifest))


def linked_outside():
    Path("bundle/rgb8.onnx").rename("outside.onnx")
    Path("bundle/rgb8.onnx").symlink_to("../outside.onnx")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: os.truncate("bundle/rgb8.onnx", 100), "truncated or from another bundle"),
        (lambda: os.truncate("bundle/manifest.json", 100), "is damaged"),
        (lambda: os.remove("bundle/0-truth.rgb8"), "is missing"),
        (lambda: shutil.rmtree("bundle"), "this is no bundle"),
        (
            lambda: edit(lambda m: m.update(format_version=2)),
            "version 2, but this library reads up to 1",
        ),
        (lambda: edit(lambda m: m.update(scale=3)), "manifest"),
        (lambda: edit(lambda m: m.update(scale=-1)), "scale is not a whole number"),
        (lambda: edit(lambda m: m["references"][0].update(width=60000)), "that the manifest says"),
        (
            lambda: edit(lambda m: m["graphs"]["rgb8"].update(file="../outside.onnx")),
            "outside its folder",
        ),
        (linked_outside, "outside its folder"),
    ],
)
def test_a_damaged_bundle_gets_a_message_and_no_crash(build, bundle, damage, message):
    shutil.copytree(bundle, "bundle")
    damage()
    assert message in run(build / "srdeploy-run", "bundle", "--verify", code=2).stderr.decode()


def test_bad_pictures_and_outputs_are_refused(build, bundle):
    Image.fromarray(photo()).save("in.png")
    before, program = Path("in.png").read_bytes(), (build / "srdeploy-run", bundle)
    Path("cut.png").write_bytes(before[:500])
    assert b"overwrite" in run(*program, "in.png", "./in.png", code=2).stderr
    assert b"cut.png" in run(*program, "cut.png", "out.png", code=2).stderr
    assert b"into a frame" in run(*program, "--pipe", "--size", "4x4", input=b"abc", code=2).stderr
    assert Path("in.png").read_bytes() == before and not Path("out.png").exists()


def test_pitches_allocations_and_the_plan_cache(build, bundle):
    run(build / "library-test", bundle, "cache")


def test_bench_tells_the_library_from_the_runtime(build, bundle):
    output = run(build / "srdeploy-run", bundle, "--bench", "--size", "32x32").stdout
    assert re.match(rb"32x32: p50 [\d.]+ ms.*the library adds", output)


@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="FFmpeg is not installed")
def test_the_documented_pipe_between_two_ffmpegs(build, bundle):
    run("ffmpeg", "-f", "lavfi", "-i", "testsrc=size=320x180:rate=30", "-frames:v", 3, "in.mp4")
    Path("bundle").symlink_to(bundle)
    Path("build").symlink_to(build)
    command = re.search(
        r"```sh\n(ffmpeg.*?)```", (ROOT / "docs/cpp-and-edge.md").read_text(), re.S
    )[1]
    run("bash", "-o", "pipefail", "-c", command.replace("1280x720", "640x360"))
    frames = [
        np.frombuffer(
            run(
                "ffmpeg", "-i", name, *["-s", "160x90", "-f", "rawvideo", "-pix_fmt", "rgb24", "-"]
            ).stdout,
            np.uint8,
        )
        for name in ("in.mp4", "out.mp4")
    ]
    assert len(frames[1]) == 3 * 160 * 90 * 3
    assert np.abs(1.0 * frames[0] - frames[1]).mean() < 8


def test_an_example_builds_against_the_installed_library(build, bundle):
    run("cmake", "--install", build, "--prefix", "prefix")
    flags = [
        f"-DCMAKE_PREFIX_PATH={Path('prefix').resolve()}",
        "-DCMAKE_EXE_LINKER_FLAGS=-fsanitize=address,undefined",
    ]
    run("cmake", "-S", ROOT / "engines/example", "-B", "example", *flags)
    run("cmake", "--build", "example")
    assert abs(int(run("example/example", bundle).stdout.split()[-1]) - 128) < 8
    assert run("example/example_c", bundle).stdout.startswith(b"PASS")
    assert run("prefix/bin/srdeploy-run", bundle, "--verify").stdout.startswith(b"PASS")


@pytest.mark.parametrize(
    "stored", sorted(ROOT.glob("tests/stored/v*/bundle")), ids=lambda path: path.parent.name
)
def test_a_bundle_of_each_format_version_verifies(build, stored):
    assert run(build / "srdeploy-run", stored, "--verify").stdout.startswith(b"PASS")
