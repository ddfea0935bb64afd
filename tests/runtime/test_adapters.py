"""LoRAs that stay unmerged in an export, held to the real PEFT."""

import contextlib
import csv
import dataclasses
import json
import shutil
from unittest import mock

import numpy as np
import pytest

import t5_export
from t5_export.artifacts.serving import AnyExportLoader
from t5_export.cli import gin_job
from t5_export.cli.export import FLAGS
from t5_export.errors import CheckFailed, InputError
from t5_export.exporters.onnx import adapters as adapter_writing
from t5_export.main import main
from t5_export.runtime.api.errors import OptionError
from t5_export.runtime.backends.compiled import INSTRUCTION_SETS, ISA_VARIABLE, CompiledBackend
from t5_export.runtime.description import Description
from t5_export.runtime.description.weights import ADAPTED
from t5_export.runtime.server.settings import Settings
from tests.builders import families, huggingface, windowed
from tests.builders.adapters import Peft, lora
from tests.builders.windowed import WINDOWED
from tests.fixtures.sharing import built_once
from tests.fixtures.workers import no_workers
from tests.runtime.compiled.conftest import VOCABULARY, wide_t5
from tests.runtime.server.harness import InThread
from tools import run_triton

TEXTS = huggingface.PROMPTS[:3]
TARGET, LENGTH = "Das Haus ist wunderbar.", 12
ANY_LOSS = t5_export.QualityGate(min_top_token_agreement=0, max_divergence=10)
SEARCH = {"num_beams": 3, "repetition_penalty": 1.5}
RULES = {"eos_token_id": [1, 5], "suppress_tokens": list(range(6, 60)), "sequence_bias": [[[70], 3.0]]}
OF_T5 = {
    "plain": {},
    "dora": {"use_dora": True, "r": 11, "target_modules": ["k", "v", "o", "wi", "wo", "lm_head"]},
    "whole": {"target_modules": "all-linear", "use_rslora": True, "rank_pattern": {"wo": 1}, "bias": "all"}
    | {"modules_to_save": ["layer_norm"]},
    "search": {"generation": SEARCH},
    "rules": {"generation": RULES},
}
OF_BART = {
    "biases": {"target_modules": ["q_proj", "fc1"], "bias": "all"},
    "dora": {"target_modules": ["q_proj", "v_proj", "out_proj", "fc2", "lm_head"], "use_dora": True}
    | {"bias": "lora_only"},
}
pytestmark = pytest.mark.filterwarnings("ignore::t5_export.LossWarning")


def export(base, directory, adapters, **options):
    with no_workers():
        options = {"target": "onnx", "max_decode_length": LENGTH} | options
        return t5_export.export(base, directory, adapters=adapters, **options)


def trained(root, base, settings):
    return base, {
        name: lora(base, root / name, seed, **own) for seed, (name, own) in enumerate(settings.items())
    }


@pytest.fixture(scope="module")
def t5():
    """Its heads of 6 are padded, and no part of a fused matrix starts on a panel."""
    return built_once(
        "t5 with adapters",
        lambda root: trained(root, huggingface.tiny_t5(root / "base", d_kv=6, num_heads=3), OF_T5),
    )


@pytest.fixture(scope="module")
def path(t5):
    return built_once("export with adapters", lambda root: export(t5[0], root, t5[1]).path)


@pytest.fixture(scope="module")
def model(path):
    return t5_export.load(path, threads=2)


def mixed(model):
    """Every text with every adapter, the base among them."""
    return list(zip(*((text, name) for text in TEXTS for name in (None, *model.adapters)), strict=True))


def assert_alone_as_in_company(model):
    texts, names = mixed(model)
    for ask in (
        lambda some, adapter: model.generate(some, adapter=adapter),
        lambda some, adapter: model.score(some, [TARGET] * len(some), adapter=adapter),
        lambda some, adapter: model.embed(some, adapter=adapter).tolist(),
    ):
        assert ask(texts, names) == [ask([text], name)[0] for text, name in zip(texts, names, strict=True)]


def test_one_batch_gives_each_row_what_peft_gives_with_its_adapter(t5, model):
    texts, names = mixed(model)
    pefts = {name: Peft(t5[0], t5[1].get(name)) for name in set(names)}
    own = {name: OF_T5.get(name, {}).get("generation", {}) for name in pefts}
    assert model.adapters == tuple(OF_T5)
    written = [found["output_ids"][0] for found in model.generate(texts, adapter=names)]
    assert written == [
        pefts[y].ids(x, max_new_tokens=LENGTH, **own[y]) for x, y in zip(texts, names, strict=True)
    ]
    scores = model.score(texts, [TARGET] * len(texts), adapter=names)
    assert scores == pytest.approx(
        [pefts[y].score(x, TARGET) for x, y in zip(texts, names, strict=True)], 1e-5
    )
    assert len(set(np.round(scores, 2))) == len(scores)


def test_rows_with_different_adapters_share_their_steps(model):
    before = model._backend.tally()
    model.predict(TEXTS, adapter=["plain", None, "dora"], min_decode_length=LENGTH)
    assert (model._backend.tally() - before)["passes"] <= LENGTH


def test_a_row_does_not_depend_on_its_neighbours_adapters(model):
    assert_alone_as_in_company(model)


def test_a_request_overrules_its_adapters_own_defaults(model):
    assert model.options({"adapter": "search"}).beam_size == 3
    options = model.options({"adapter": "search", "temperature": 0.5})
    assert (options.beam_size, options.repetition_penalty) == (1, 1.5)
    assert model.options({"adapter": ""}) == model.policy.defaults


@pytest.mark.parametrize("name", INSTRUCTION_SETS[:3])
def test_every_instruction_set_runs_them(name, path, model, monkeypatch):
    monkeypatch.setenv(ISA_VARIABLE, name)
    texts, names = mixed(model)
    found, expected = (x.score(texts, texts, adapter=names) for x in (t5_export.load(path), model))
    assert found == pytest.approx(expected, 1e-4)


def test_every_signature_takes_a_column_of_adapters(model):
    names, texts = ["dora", "", "plain"], [TEXTS[0]] * 3
    others = {"serving_default": {}, "embed": {}, "generate": {"options": [""] * 3}}
    others |= {"score": {"targets": [TARGET] * 3}, "rank": {"choices": ["a house\tthe fox"] * 3}}
    expected = {
        "serving_default": ("outputs", [x.encode() for x in model.predict(texts, adapter=names)]),
        "embed": ("embeddings", model.embed(texts, adapter=names).tolist()),
        "generate": ("scores", [x["scores"] for x in model.generate(texts, adapter=names)]),
        "score": ("scores", model.score(texts, [TARGET] * 3, adapter=names)),
        "rank": ("scores", [model.score(texts[:2], ["a house", "the fox"], adapter=x) for x in names]),
    }
    for signature, (output, values) in expected.items():
        found = model.run(signature, {"inputs": texts, "adapter": names} | others[signature])[output]
        assert found.tolist() == (values if found.dtype == object else np.float32(values).tolist())


def test_tensorflow_servings_route_takes_an_adapter_for_each_instance(path, model):
    texts, names = mixed(model)
    instances = [{"inputs": text, "adapter": name or ""} for text, name in zip(texts, names, strict=True)]
    settings = Settings(port=0, threads=1)
    with contextlib.closing(InThread(AnyExportLoader().load(path, settings), settings)) as server:
        _, reply = server.call("/v1/models/t5:predict", {"instances": instances})
        _, named = server.call("/v1/models/t5:search:predict", {"instances": texts})
        twice = {"instances": instances[:1], "parameters": {"adapter": "dora"}}
        assert server.call("/v1/models/t5:predict", twice)[0] == 400
        status, refusal = server.call("/v1/models/dorra:predict", {"instances": texts})
        assert status == 404 and "'t5:dora'" in refusal["error"]
    assert [row["outputs"] for row in reply["predictions"]] == model.predict(texts, adapter=names)
    assert [row["outputs"] for row in named["predictions"]] == model.predict(texts, adapter="search")


@pytest.mark.thorough
def test_the_real_triton_takes_an_adapter_for_each_row(t5, model, tmp_path):
    from tests.exporters.triton import clients

    repository = export(t5[0], tmp_path, {"dora": t5[1]["dora"]}, target="triton").path
    names, texts = ["dora", "", "dora"], list(TEXTS)
    with run_triton.running(repository) as server, clients.connect(server, clients.GRPC) as client:
        written = client.infer("t5", clients.tensors(clients.GRPC, texts, adapter=names))
        scored = client.infer("t5", clients.tensors(clients.GRPC, texts, adapter=names, targets=texts))
        streamed = clients.streamed(server, "t5_stream", text_input=texts[0], adapter="dora")
    assert clients.texts_of(written) == [[text] for text in model.predict(texts, adapter=names)]
    assert scored.as_numpy("scores")[:, 0] == pytest.approx(model.score(texts, texts, adapter=names), 1e-5)
    assert [streamed] == model.predict(texts[:1], adapter="dora")


def test_an_unknown_adapter_is_an_error_that_lists_the_names(model, runtimes):
    with pytest.raises(OptionError, match=f"unknown adapter 'x': the adapters are {', '.join(OF_T5)}"):
        model.predict(["a", "b"], adapter=["plain", "x"])
    for names in (["plain"], {"plain", "dora"}, {"plain": 1, "dora": 0}):
        with pytest.raises(OptionError, match="a list of one for each of the 2 texts"):
            model.predict(["a", "b"], adapter=names)
    for other in runtimes.values():
        with pytest.raises(OptionError, match="this export has none"):
            other.predict(["a"], adapter="plain")


def test_another_back_end_answers_for_the_base_and_refuses_an_adapter(path, model):
    graphs = t5_export.load(path, backend="onnxruntime")
    assert graphs.predict(TEXTS) == model.predict(TEXTS)
    for ask in (graphs.predict, graphs.embed):
        with pytest.raises(OptionError, match="the onnxruntime back end cannot run an adapter"):
            ask(TEXTS[:2], adapter=[None, "plain"])


@pytest.mark.thorough
def test_a_gpu_answers_for_the_base_and_refuses_an_adapter(path, model):
    from tests.runtime.backends import devices

    with devices.a_gpu():
        gpu = t5_export.load(path, device="cuda")
    assert gpu.score(["a"], ["b"]) == pytest.approx(model.score(["a"], ["b"]), 1e-2)
    with pytest.raises(OptionError, match="the cuda back end cannot run an adapter"):
        gpu.predict(["a"], adapter="plain")


def test_inspect_names_the_adapters_without_their_every_default(t5, path, capsys):
    assert main(["inspect", path]) == 0
    report = capsys.readouterr().out
    assert str(t5[1]["dora"]) in report and "'adapter': 'dora'" not in report


@pytest.mark.parametrize("name", ["encoder.0.self_attention.qkv", "encoder.0.self_attention.norm"])
def test_the_library_refuses_adapters_that_do_not_fit(name, path):
    description = Description.load(path)
    index = dict(description.weights.index)
    values = index[name + ADAPTED]
    index[name + ADAPTED] = dataclasses.replace(values, shape=(values.shape[0] - 1,))
    weights = dataclasses.replace(description.weights, index=index)
    with pytest.raises(ValueError, match=f"{name}.owners does not fit"):
        CompiledBackend(dataclasses.replace(description, weights=weights))


def test_predict_takes_each_rows_adapter_from_a_column(path, model, tmp_path):
    names = ["dora", "", "search"]
    (tmp_path / "in.csv").write_text("text,who\n" + "".join(f"{TEXTS[0]},{name}\n" for name in names))
    files = [f"--input_file={tmp_path / 'in.csv'}", f"--output_file={tmp_path / 'out.csv'}"]
    assert main(["predict", path, *files, "--column=text", "--adapter={who}"]) == 0
    with open(tmp_path / "out.csv") as table:
        assert [row["output"] for row in csv.DictReader(table)] == model.predict(
            [TEXTS[0]] * 3, adapter=names
        )


def test_a_resumed_run_keeps_no_answer_of_another_adapter(path, model, tmp_path, monkeypatch, capsys):
    def run(name, *flags):
        (tmp_path / "in.csv").write_text(f"text,who\n{TEXTS[0]},{name}\n")
        files = [f"--input_file={tmp_path / 'in.csv'}", f"--output_file={tmp_path / 'out.csv'}"]
        return main(["predict", path, *files, "--column=text", "--resume", *flags])

    with monkeypatch.context() as patch:
        patch.setattr("t5_export.bulk.answering.require_an_answer", mock.Mock(side_effect=InputError("Cut.")))
        assert run("dora", "--adapter={who}") == 2
    assert run("dora", "--adapter=plain") == 2 and "the options changed" in capsys.readouterr().err
    assert run("rules", "--adapter={who}") == 0 and "Resuming after 1 rows" in capsys.readouterr().err
    with open(tmp_path / "out.csv") as table:
        earlier, expected = model.predict(TEXTS[:1] * 2, adapter=["dora", "rules"])
        assert next(csv.DictReader(table))["output"] == expected != earlier


def test_translate_and_summarize_ask_only_the_adapter(model, monkeypatch):
    asked, answer = [], model.answer
    monkeypatch.setattr(model, "answer", lambda call: asked.extend(call.rows) or answer(call))
    model.translate(["Hello world. That is good."], prefix="", adapter="dora")
    model.summarize(TEXTS[1:], prefix="", adapter="dora")
    assert {row.options.adapter for row in asked} == {"dora"}


@pytest.mark.parametrize("quantize", ["int8", pytest.param("int4", marks=pytest.mark.thorough)])
def test_rounding_costs_an_adapter_no_more_than_it_costs_the_base(quantize, t5, model, tmp_path):
    some = {name: t5[1][name] for name in ("dora", "whole")}
    rounded = t5_export.load(export(t5[0], tmp_path, some, quantize=quantize, quality_gate=ANY_LOSS).path)

    def gap(name):
        columns = {"inputs": huggingface.PROMPTS, "targets": [TARGET] * 8, "adapter": [name] * 8}
        return np.abs(
            np.subtract(*(x.run("score", columns)["token_log_probs"] for x in (rounded, model)))
        ).mean()

    assert max(map(gap, some)) < 2 * gap("")
    assert_alone_as_in_company(rounded)


@pytest.mark.parametrize("quantize", ["none", pytest.param("int8", marks=pytest.mark.thorough)])
@pytest.mark.parametrize("family", ["bart", pytest.param("pegasus", marks=pytest.mark.thorough)])
def test_biases_and_a_folded_scale_stay_apart(family, quantize, tmp_path):
    base, adapters = trained(tmp_path, families.FAMILIES[family](tmp_path / "base"), OF_BART)
    model = t5_export.load(
        export(base, tmp_path / "out", adapters, quantize=quantize, quality_gate=ANY_LOSS).path
    )
    for name, directory in adapters.items():
        expected = [Peft(base, directory).score(text, TARGET) for text in TEXTS]
        found = model.score(TEXTS, [TARGET] * 3, adapter=name)
        assert found == pytest.approx(expected, 1e-5 if quantize == "none" else 0.01)
    assert_alone_as_in_company(model)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        (
            "t5gemma",
            {"target_modules": ["q_proj", "v_proj", "o_proj", "up_proj", "out_proj"], "use_dora": True},
        ),
        ("longt5_global", {"target_modules": "all-linear", "bias": "all", "modules_to_save": ["layer_norm"]}),
    ],
)
def test_other_kinds_of_attention_take_adapters(family, settings, tmp_path):
    base, adapters = trained(tmp_path, WINDOWED[family](tmp_path / "base"), {"own": settings})
    model = t5_export.load(export(base, tmp_path / "out", adapters).path)
    expected = [Peft(base, adapters["own"]).score(text, TARGET) for text in TEXTS]
    assert model.score(TEXTS, [TARGET] * 3, adapter="own") == pytest.approx(expected, 1e-4)
    assert_alone_as_in_company(model)


@pytest.mark.thorough
def test_t5gemma_2_takes_an_adapter(tmp_path):
    base, own = (windowed.saved_by_5(name, tmp_path / name) for name in ("t5gemma_2", "t5gemma_2_lora"))
    # transformers 4 lacks it, so the answers are stored ones.
    model = t5_export.load(export(base, tmp_path / "out", {"own": own}, oracle="numpy").path)
    for name, directory in (("own", own), (None, base)):
        expected = [sum(x["token_log_probs"]) for x in json.loads((directory / "answers.json").read_text())]
        found = model.score(windowed.TEXTS, windowed.TEXTS[::-1], adapter=name)
        assert found == pytest.approx(expected, 1e-5)
    assert_alone_as_in_company(model)


@pytest.mark.thorough
def test_a_draft_changes_no_adapters_answer(tmp_path):
    small = huggingface.tiny_t5(tmp_path / "small", **huggingface.GATED_UNTIED)
    large = huggingface.tiny_t5(tmp_path / "large", num_layers=8, **huggingface.GATED_UNTIED)
    own = lora(large, tmp_path / "own", target_modules=["v", "wi_0", "wi_1", "lm_head"])
    model = t5_export.load(export(large, tmp_path / "out", {"own": own}, draft=small).path)
    expected = Peft(large, own)
    for text in TEXTS:
        [found] = model.generate([text], adapter="own")
        assert found["output_ids"] == [expected.ids(text, max_new_tokens=LENGTH)]
    assert model._backend.tally()["guesses"]


@pytest.mark.thorough
@pytest.mark.parametrize("quantize", ["none", "int8"])
def test_an_adapted_head_keeps_the_shortlist_exact(quantize, tmp_path):
    base = wide_t5(tmp_path / "base")
    head = {"target_modules": ["lm_head"], "use_dora": True, "strength": 0.3}
    adapters = {"head": lora(base, tmp_path / "head", **head)}
    model = t5_export.load(
        export(base, tmp_path / "out", adapters, quantize=quantize, quality_gate=ANY_LOSS).path
    )
    before = model._backend.tally()
    unscored = [model.predict([text], adapter="head")[0] for text in huggingface.PROMPTS]
    work = model._backend.tally() - before
    assert work["exact_scores"] < work["rows"] * VOCABULARY
    assert unscored * 2 == model.predict(huggingface.PROMPTS * 2, adapter="head")  # By other estimates.
    assert unscored == [x["outputs"][0] for x in model.generate(huggingface.PROMPTS, adapter="head")]


@pytest.mark.parametrize(("quantize", "check"), [("none", "log-probabilities"), ("int8", "effect")])
def test_an_adapter_that_is_lost_on_the_way_is_not_published(quantize, check, t5, tmp_path, monkeypatch):
    monkeypatch.setattr(adapter_writing, "write", lambda *_: None)
    monkeypatch.setattr("t5_export.quantization._FLOAT_SHARES", (0.0,))
    mild = lora(t5[0], tmp_path / "mild", strength=0.02)
    with pytest.raises(CheckFailed, match=f"adapter mild, {check}"):
        export(t5[0], tmp_path / "out", {"mild": mild}, quantize=quantize, quality_gate=ANY_LOSS)
    assert not list(tmp_path.glob("out/[0-9]*"))


def test_verify_checks_the_adapters_that_it_is_given_and_names_the_rest(t5, path, capsys, in_process):
    command = ["verify", path, f"--model_dir={t5[0]}"]
    assert main([*command, *(f"--adapter={name}={t5[1][name]}" for name in ("search", "rules"))]) == 0
    report = capsys.readouterr().out
    assert (
        "ok    adapter rules" in report
        and "not checked, for want of --adapter: plain, dora, whole." in report
    )
    assert main([*command, f"--adapter=plain={t5[1]['dora']}"]) == 1
    assert "FAIL  adapter plain, log-probabilities" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("settings", "what"),
    [
        ({"modules_to_save": ["lm_head"]}, "token table"),
        ({"modules_to_save": ["wo"]}, r"copy of \S+wo.weight"),
    ],
)
def test_an_adapter_with_a_large_tensor_of_its_own_is_refused(settings, what, t5, tmp_path):
    own = lora(t5[0], tmp_path / "own", **settings)
    with pytest.raises(InputError, match=f"the adapter own has its own {what}.*\n.*--weights={own}"):
        export(t5[0], tmp_path / "out", {"own": own})


def test_an_adapter_may_bring_the_bases_tokenizer_and_no_other(t5, tmp_path):
    import transformers

    own, tokenizer = (
        shutil.copytree(t5[1]["plain"], tmp_path / "own"),
        transformers.AutoTokenizer.from_pretrained(t5[0]),
    )
    tokenizer.save_pretrained(own)
    assert not export(t5[0], tmp_path / "out", [f"own={own}"]).notes
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(own)
    with pytest.raises(InputError, match="has its own tokenizer"):
        export(t5[0], tmp_path / "out", {"own": own})


@pytest.mark.parametrize(
    "given", [{"adapter": ["a=x=1", "b=y"]}, {"gin_param": ["export.adapters = {'a': 'x=1', 'b': 'y'}"]}]
)
def test_a_flag_and_gin_name_adapters_alike(given):
    options = dict.fromkeys(flag.name for flag in FLAGS) | given
    assert gin_job.build(options).source_request.adapters == (("a", "x=1"), ("b", "y"))


@pytest.mark.parametrize(
    ("adapters", "options", "message"),
    [
        (["{plain}"], {}, "needs a name and a directory"),
        (["a:b={plain}"], {}, "cannot be named 'a:b'"),
        (["a={plain}", "a={dora}"], {}, "two adapters are named a"),
        (["a={base}"], {}, "has no adapter_config.json"),
        (["a={base}/none"], {}, "does not exist"),
        (["a={plain}"], {"target": "saved_model"}, "a SavedModel cannot keep adapters apart"),
        (["a={plain}"], {"weights": "{dora}"}, "without --weights"),
    ],
)
def test_a_slip_is_refused_with_its_fix(adapters, options, message, t5, tmp_path):
    places = {"base": t5[0], **t5[1]}
    options = {name: value.format(**places) for name, value in options.items()}
    with pytest.raises(InputError, match=message):
        export(t5[0], tmp_path, [text.format(**places) for text in adapters], **options)
