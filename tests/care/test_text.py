import pytest
import torch
import transformers

from pyrep.agents import care
from pyrep.agents.care import text
from pyrep.agents.care.config import DEFAULT_TEXT_MODEL
from pyrep.agents.care.tasks import find_tasks
from pyrep.errors import InputError
from tests.care.toy import SHIPPED, echo_tasks
from tests.learners import SMALL_CARE

SMALL_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def test_the_shipped_vectors_need_no_model(monkeypatch):
    monkeypatch.delattr(text, "embed")
    vectors = text.vectors_of(list(SHIPPED.values()), DEFAULT_TEXT_MODEL)
    assert vectors.shape == vectors.unique(dim=0).shape == (50, 768)


def test_the_shipped_vectors_are_robertas_first_token():
    texts = list(SHIPPED.values())
    tokens = transformers.AutoTokenizer.from_pretrained(DEFAULT_TEXT_MODEL)(texts, padding=True, return_tensors="pt")
    with torch.no_grad():
        expected = transformers.AutoModel.from_pretrained(DEFAULT_TEXT_MODEL)(**tokens).last_hidden_state[:, 0]
    torch.testing.assert_close(text.vectors_of(texts, DEFAULT_TEXT_MODEL), expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(text.embed(texts[:2], DEFAULT_TEXT_MODEL), expected[:2], atol=1e-4, rtol=1e-4)


def test_another_model_by_name_or_folder(tmp_path):
    for kind in (transformers.AutoTokenizer, transformers.AutoModel):
        kind.from_pretrained(SMALL_MODEL).save_pretrained(tmp_path / "model")
    tasks = [task._replace(description=f"Say the {task.name} thing.") for task in echo_tasks()]
    config = care.configure(text_model=str(tmp_path / "model"), steps=3, warmup=1, out=tmp_path / "run", **SMALL_CARE)
    care.train(config, tasks)
    expected = text.embed([task.description for task in tasks], SMALL_MODEL)
    assert expected.shape == (2, 384)
    (tmp_path / "model").rename(tmp_path / "gone")
    torch.testing.assert_close(care.load(tmp_path / "run").context.vectors, expected)
    with pytest.raises(InputError, match="reads 512 tokens"):
        text.embed(["word " * 600], SMALL_MODEL)
    with pytest.raises(InputError, match="cannot load the text model"):
        text.embed(["word"], str(tmp_path / "model"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_tasks_as_people_save_it(encoding, tmp_path):
    (tmp_path / "tasks.toml").write_bytes('Door_Open = " Ouvrir  la fenêtre. "\r\nreach = "Go."'.encode(encoding))
    tasks, trained = find_tasks(care.configure(tasks=tmp_path / "tasks.toml"))
    assert (tasks, trained) == ([care.Task("door-open-v3", "Ouvrir la fenêtre."), care.Task("reach-v3", "Go.")], 2)
