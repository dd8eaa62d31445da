"""The demo trains end to end, and reads a user's text however it was saved."""

import math
import re
import unicodedata

import demo
import pytest
import torch
from tiny_gpt import Corpus, TinyGPT, load_text

TEXT = "“Déjà vu,” she said, and paid 5 € for the café.\nNobody answered.\n" * 60


def test_demo_trains_both_runs_and_plots(tmp_path, capsys):
    (tmp_path / "my text.txt").write_text(TEXT, encoding="utf-8")
    demo.main(["--text", str(tmp_path / "my text.txt"), "--steps", "8", "--out", str(tmp_path)])
    output = capsys.readouterr().out

    def row(label):
        return map(float, re.search(rf"{label}.*?([\d.]+) +([\d.]+) +[+-]", output).groups())

    torch_loss, lean_loss = row("Validation loss")
    assert torch_loss < 0.7 * math.log(256)
    assert lean_loss == pytest.approx(torch_loss, rel=0.01)
    torch_bytes, lean_bytes = row("with weight and gradient")
    assert torch_bytes == 16
    assert 7 <= lean_bytes < 7.15
    assert (tmp_path / "demo-loss.png").read_bytes().startswith(b"\x89PNG")


SAVED_AS = {
    "utf-8": TEXT.encode(),
    "utf-8 with a mark": TEXT.encode("utf-8-sig"),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "decomposed accents": unicodedata.normalize("NFD", TEXT).encode(),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_utf8_reads_the_same_however_it_was_saved(form, tmp_path):
    (tmp_path / "text").write_bytes(SAVED_AS[form])
    assert load_text(tmp_path / "text") == TEXT


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        *((name, TEXT) for name in ("utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")),
        ("utf-16-le", "Plain ASCII, which is valid UTF-8 too"),
        ("gbk", "优化器的状态"),
        ("koi8-r", "Привет, мир"),
    ],
    ids=lambda value: value[:9],
)
def test_another_encoding_is_asked_for_and_never_guessed(encoding, text, tmp_path):
    (tmp_path / "text").write_bytes(text.encode(encoding))
    with pytest.raises(ValueError, match="--encoding"):
        load_text(tmp_path / "text")
    assert load_text(tmp_path / "text", encoding) == text


BAD_FILES = {
    "is empty": b" \r\n",
    "too short": b"Hello.",
    "binary": bytes(range(128)) * 40,
    f"byte 0xff in position {len(TEXT.encode())}": TEXT.encode() + b"\xff",
    "No such file": None,
    "Is a directory": None,
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_unusable_text_gets_one_line(cause, tmp_path):
    path = tmp_path if cause == "Is a directory" else tmp_path / "text"
    if BAD_FILES[cause] is not None:
        path.write_bytes(BAD_FILES[cause])
    with pytest.raises(SystemExit) as stop:
        demo.main(["--text", str(path), "--out", str(tmp_path / "out")])
    message = stop.value.code.replace(str(path), "FILE")
    assert cause in message
    assert "\n" not in message
    assert not (tmp_path / "out").exists()


def test_validation_text_is_never_trained_on():
    corpus = Corpus("a" * 1800 + "b" * 200)
    assert corpus.training.unique().tolist() == [ord("a")]
    assert corpus.validation.unique().tolist() == [ord("b")]


def test_ranks_share_out_the_batch_of_one_process():
    corpus = Corpus(load_text())
    shares = [next(corpus.batches(seed=3, rank=rank, ranks=2)) for rank in range(2)]
    assert torch.equal(torch.stack(shares, 1).flatten(0, 1), next(corpus.batches(seed=3)))


def test_bf16_model_starts_where_fp32_does():
    batch = next(Corpus(TEXT).batches(size=2))
    assert TinyGPT().to(torch.bfloat16)(batch) == TinyGPT()(batch)
