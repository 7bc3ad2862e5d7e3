import gzip
import json
from collections import Counter

import pyarrow.parquet
import pytest
from support import make_wordpiece, results
from transformers import DataCollatorForLanguageModeling

from bert_forgetting import control, mlm, study
from bert_forgetting.common import corpus, demo, text_files
from data_prep import InputError

ROWS = [(n // 3, f'Caption {n}, "é"') for n in range(60)]
TEXTS = [text for _, text in ROWS]
FILES = {
    "coco.json": json.dumps(
        {
            "info": {"description": "not a caption"},
            "images": [{"id": 0}],
            "annotations": [{"image_id": i, "caption": f" {text}\n"} for i, text in ROWS],
        }
    ),
    "genome.json": json.dumps(
        [
            {"id": n, "regions": [{"image_id": i, "phrase": t} for i, t in ROWS if i == n]}
            for n in range(21)
        ]
    ),
    "sbu.json": json.dumps({"image_urls": [f"u{i}" for i, _ in ROWS], "captions": TEXTS}, indent=1),
    "conceptual.tsv": "".join(f"{text}\thttp://images/{i}\n" for i, text in ROWS),
    "header.csv": "Image_ID;Caption\n" + "".join(f"{i};{text}\r\n" for i, text in ROWS),
    "rows.jsonl": "".join(json.dumps({"text": text, "image": i}) + "\n" for i, text in ROWS),
}
BY_IMAGE = {f"{n}.jpg": [text for i, text in ROWS if i == n] for n in range(20)}


def quoted(text):
    return '"' + text.replace('"', '""') + '"'


def lines(header, row):
    return header + "".join(row.format(i=i, t=t, q=quoted(t)) + "\n" for i, t in ROWS)


FILES |= {
    "rows.ndjson": FILES["rows.jsonl"],
    "rows.txt": FILES["rows.jsonl"],
    "karpathy.json": json.dumps(
        {
            "images": [
                {"sentences": [{"tokens": ["a"], "raw": t} for t in texts], "filename": name}
                for name, texts in BY_IMAGE.items()
            ]
        }
    ),
    "by-name.json": json.dumps(BY_IMAGE),
    "photo.csv": lines("photo,caption\n", "{i},{q}"),
    "file.txt": lines("file;caption\n", "{i};{q}"),
    "any-name.csv": lines("caption,shot\n", "{q},my pictures/{i}.JPG"),
    "id.csv": lines("id,caption\n", "{i},{q}"),
    "path.jsonl": "".join(json.dumps({"path": f"p/{i}", "caption": t}) + "\n" for i, t in ROWS),
    "nested.json": json.dumps([{"image": {"path": f"{i}.png"}, "caption": t} for i, t in ROWS]),
    "bars.csv": lines("image|caption\n", "{i}.jpg|{t}"),
    "flickr30k.csv": lines("image_name| comment_number| comment\n", "{i}.jpg| 0| {t}"),
    "flickr8k.txt": lines("image,caption\n", "{i}.jpg,{q}"),
    "unquoted.txt": lines("Captions of 2020\n\nImage,Caption\n", "{i}.jpg,{t}"),
    "text-first.txt": lines("caption;file_name\n", "{q};{i}.jpg"),
    "results.token": lines("", "{i}.jpg#0\t{t}"),
    "bare.csv": lines("", "images/{i}.png,{q}"),
    "conceptual.txt": FILES["conceptual.tsv"],
    "lists.csv": "raw,filename\n"
    + "".join(f"{quoted(json.dumps(texts))},{name}\n" for name, texts in BY_IMAGE.items()),
    "columns.csv": "image,caption_0,caption_1,caption_2\n"
    + "".join(",".join([name, *map(quoted, texts)]) + "\n" for name, texts in BY_IMAGE.items()),
}


def read(path, held_out=5, limit=None):
    return corpus.read_corpus([path], held_out, limit, seed=0)


def everything(texts):
    return texts.texts(range(len(texts.ends) - 1))


@pytest.mark.parametrize("form", ["plain", "packed", "packed and large"])
@pytest.mark.parametrize("name", FILES)
def test_each_format_gives_its_captions_and_holds_out_whole_images(
    name, form, tmp_path, monkeypatch
):
    path, content = tmp_path / name, FILES[name].encode()
    if form != "plain":
        path, content = tmp_path / f"{name}.gz", gzip.compress(content)
    monkeypatch.setattr(text_files._Reader, "_is_large", lambda _: "large" in form)
    path.write_bytes(content)
    texts = read(path)
    assert everything(texts) == TEXTS and (len(texts.train), len(texts.held_out)) == (54, 6)
    assert not {ROWS[n][0] for n in texts.train} & {ROWS[n][0] for n in texts.held_out}


def test_prose_that_resembles_a_header_or_a_file_name_stays_whole(tmp_path):
    prose = ["Music, text, and dance", "photo.jpg is a file", "[1] A note", "see http://a.b"]
    (tmp_path / "a.txt").write_text("\n".join(prose))
    assert everything(read(tmp_path / "a.txt")) == prose


def test_the_same_line_of_parallel_files_is_one_image(tmp_path):
    paths = [tmp_path / f"train.{n}.en" for n in range(3)]
    for n, path in enumerate(paths):
        path.write_text("\n".join(TEXTS[n::3]))
    texts = corpus.read_corpus(paths, 5, None, seed=0)
    held_images = [ROWS[TEXTS.index(text)][0] for text in texts.texts(texts.held_out)]
    assert list(Counter(held_images).values()) == [3, 3]


def test_general_test_supplies_the_held_out_texts_and_none_is_trained_on(tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(TEXTS[:40]))
    (tmp_path / "b.txt").write_text("\n".join(TEXTS[30:]))
    flags = f"--general {tmp_path}/a.txt --general-test {tmp_path}/b.txt --held-out 20"
    general = corpus.read_corpora(mlm.parse_flags(flags.split()))["general"]
    held_out = set(general.texts(general.held_out))
    assert len(held_out) == 20 and held_out <= set(TEXTS[30:]) and held_out & set(TEXTS[:40])
    assert set(general.texts(general.train)) == set(TEXTS[:40]) - held_out


def test_a_stored_run_that_took_a_table_for_plain_text_still_opens(mlm_flags, tmp_path, capsys):
    path, out = tmp_path / "captions.txt", tmp_path / "run"
    table = FILES["flickr8k.txt"]
    path.write_text(table.replace(",", "<unk>,"), encoding="utf-8")  # gives its lines as texts
    mlm.main([*mlm_flags, "--captions", str(path), "--out", str(out)])
    path.write_text(table, encoding="utf-8")
    with pytest.raises(InputError, match="content of --captions differs"):
        mlm.main(["--out", str(out)])
    config = json.loads((out / "config.json").read_bytes())
    (out / "config.json").write_text(json.dumps(config | {"format": 1}))
    mlm.main(["--out", str(out)])
    assert "now gives other texts" in capsys.readouterr().err and results(out)["kept_step"] == 4


def general_file(path, mark):
    lines = [f"The {mark} river {n} flows north ." for n in range(40)]
    rows = [json.dumps({"text": line}) for line in lines] if path.suffix == ".jsonl" else lines
    path.write_text("\n".join(rows), encoding="utf-8")
    return str(path)


@pytest.mark.parametrize("flag", ["--general", "--general-test"])
@pytest.mark.parametrize("name", ["cut.txt", "cut.jsonl"])
def test_general_text_with_its_words_cut_out_is_refused(tmp_path, flag, name):
    files = {"--general": general_file(tmp_path / "whole.txt", "Rhine")}
    files[flag] = general_file(tmp_path / name, "<unk>")
    with pytest.raises(InputError, match=f"{name}: 40 rare words .* wiki.train.raw"):
        mlm.main([*sum(files.items(), ()), "--out", str(tmp_path / "run")])
    assert not (tmp_path / "run").exists()


def test_a_text_that_only_mentions_the_mark_keeps_it(tmp_path):
    texts = [*demo.general_text(), "An unknown word is written <unk>."]
    (tmp_path / "a.txt").write_text("\n".join(texts), encoding="utf-8")
    general = corpus.read_corpora(mlm.parse_flags(["--general", f"{tmp_path}/a.txt"]))["general"]
    assert general.texts(range(len(texts))) == texts


def test_of_the_published_wikitexts_only_the_raw_one_is_taken(shared):
    def read_general(name):
        flags = ["--general", str(shared / "data/wikipedia" / name)]
        return corpus.read_corpora(mlm.parse_flags(flags))["general"]

    assert len(read_general("wiki.valid.raw").train) > 1000
    with pytest.raises(InputError, match="raw version"):
        read_general("wikitext-2-valid.txt")


def test_a_stored_study_on_text_with_words_cut_out_goes_on(mlm_flags, tmp_path):
    # Releases that took such text deleted the mark, so they read both of these files alike.
    flags = [
        *mlm_flags,
        "--general",
        general_file(tmp_path / "a.txt", ""),
        "--out",
        str(tmp_path / "run"),
    ]
    study.main([*flags, "--methods", "mlm"])
    general_file(tmp_path / "a.txt", "<unk>")
    study.main([*flags, "--methods", "control"])
    first, added = (results(tmp_path / f"run/{name}/seed-0/train") for name in ("mlm", "control"))
    assert added["before"] == first["before"]


@pytest.mark.parametrize(
    ("flags", "size"), [("", 32), ("--captions a.txt", 256), ("--captions a.txt --batch-size 8", 8)]
)
@pytest.mark.parametrize("script", [mlm, control, study])
def test_real_captions_get_a_large_batch(script, flags, size):
    tasks = ["--tasks", "CoLA"] if script is study else []  # the study's demo has its own size
    assert script.parse_flags([*tasks, *flags.split()]).batch_size == size


@pytest.mark.parametrize(
    "columns",
    [
        {"text": [" = Life = \n", "", "A well @-@ known dog\n", "A cat"]},
        {"image_id": [1, 2], "caption": ["A well-known dog", "A cat"]},
        {"image": [{"path": "a.jpg"}], "captions": [["A well-known dog", "A cat"]]},
    ],
)
def test_a_parquet_file_gives_its_texts(tmp_path, columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet")
    found = []
    text_files.read_texts(tmp_path / "a.parquet", lambda text, _: found.append(text.strip()))
    assert found == ["A well-known dog", "A cat"]


def test_wikitext_loses_its_headings_and_marks(tmp_path):
    (tmp_path / "a.txt").write_text(
        " \n = = Life = = \n A 3 @.@ 5 m well @-@ known\nCategory:Fish\nx = y =\n"
    )
    assert everything(read(tmp_path / "a.txt")) == ["A 3.5 m well-known", "x = y ="]


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("captions/captions_val2017.json", 25014),
        ("captions/Validation_GCC-1.1.0-Validation.tsv", 5000),
        ("captions/region_descriptions.json", 1278),
        ("captions/sbu-captions-all.json", 5),
        ("captions/flickr30k/train.1.en.gz", 29000),
        ("wikipedia/sentences.jsonl", 4600 - 596),
    ],
)
def test_published_files_give_their_row_counts(shared, name, count):
    assert len(everything(read(shared / "data" / name))) == count


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": "b"}\n{"body": "c"}', "line 3: no text"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b"}\n{"text": }', "line 3, column 10: broken JSON"),
        ("a.json", '{"annotations": [{"bbox": 1}]}', "holds no text"),
        ("a.json", '{"captions": ["a", "b"], "image_urls": ["u"]}', "differ in length"),
        ("a.tsv", "a\thttp://x\nb", "line 2: no caption with its image"),
        ("a.txt", "the only one", "too few"),
        ("a.txt", "caption,image\na,1.jpg\nb\nc", "line 3: this and 1 more of 3 rows are unlike"),
        ("a.gz", "packed", "unpack"),
    ],
)
def test_a_bad_file_is_named(name, text, message, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(tmp_path / name)


def corpora(*flags):
    args = mlm.parse_flags([str(flag) for flag in flags])
    return args, corpus.read_corpora(args)


@pytest.mark.parametrize("is_large", [False, True])
def test_another_encoding_is_refused_at_its_line_and_read_with_the_flag(
    is_large, tmp_path, monkeypatch
):
    monkeypatch.setattr(text_files._Reader, "_is_large", lambda _: is_large)
    for name in ("header.csv", "flickr8k.txt"):
        (tmp_path / name).write_bytes(FILES[name].encode("cp1252"))
        with pytest.raises(InputError, match="line 2: not utf-8 text.*--encoding"):
            corpora("--captions", tmp_path / name)
        _, read = corpora("--captions", tmp_path / name, "--encoding", "cp1252")
        assert everything(read["captions"]) == TEXTS


def test_a_caption_has_a_limit_that_general_text_may_pass(tmp_path):
    (tmp_path / "a.txt").write_text("\n".join([*TEXTS, "long " * 20_001]), encoding="utf-8")
    assert corpora("--general", tmp_path / "a.txt")
    with pytest.raises(InputError, match="a.txt: the text 'long .* over 100,000 characters"):
        corpora("--captions", tmp_path / "a.txt")


def test_no_token_is_lost_by_default_and_a_limit_counts_what_it_cuts(tmp_path, capsys):
    tokenizer, short = make_wordpiece(), sorted(set(demo.captions()))[:40]
    tokenizer.model_max_length = 32
    texts = [*short[:16], *(" ".join(short[n::4]) for n in range(4))]
    (tmp_path / "a.txt").write_text("\n".join(texts))
    whole = [ids[1:-1] for ids in tokenizer(texts, verbose=False)["input_ids"]]

    args, read = corpora("--captions", tmp_path / "a.txt")
    corpus.fit_to_model(tokenizer, args, read)
    step = corpus.masked(tokenizer, 32, corpus.texts_at(read["captions"], 0, 20, (0,)), (0,), 0)
    seen = Counter(token for tokens in step for token in tokens.ids[1:-1])
    for tokens in corpus.held_out_sets(tokenizer, args, read)["captions_loss"]:
        targets = dict(zip(tokens.positions, tokens.targets, strict=True))
        seen.update([targets.get(n, token) for n, token in enumerate(tokens.ids)][1:-1])
    assert seen == Counter(token for ids in whole for token in ids)
    assert args.max_tokens == 32 and "cut" not in capsys.readouterr().err

    args, read = corpora("--captions", tmp_path / "a.txt", "--max-tokens", 30)
    corpus.fit_to_model(tokenizer, args, read)
    assert len(corpus.texts_at(read["captions"], 0, 20, (0,))) == 18
    assert "captions: 4 of 20 texts are cut to 30 tokens" in capsys.readouterr().err


def test_an_epoch_holds_every_training_text_once():
    texts = corpus.read_corpus(TEXTS, 5, 23, seed=0)
    epochs = [
        [t for step in range(4 * e, 4 * e + 4) for t in corpus.texts_at(texts, step, 7, (0,))]
        for e in (0, 1)
    ]
    assert sorted(epochs[0]) == sorted(epochs[1]) == sorted(texts.texts(texts.train))
    assert len(epochs[0]) == 23 and epochs[0] != epochs[1]


def test_masking_rates_are_berts_and_those_of_transformers_collator():
    tokenizer, texts = make_wordpiece(), demo.general_text() * 6
    clean = tokenizer(texts)["input_ids"]
    stock = DataCollatorForLanguageModeling(tokenizer, seed=1)(
        [{"input_ids": ids} for ids in clean]
    )

    def rates(pairs):
        kinds = Counter(
            "mask" if new == 4 else "same" if new == old else "other" for new, old in pairs
        )
        return [
            len(pairs) / sum(len(ids) - 2 for ids in clean),
            *(kinds[k] / len(pairs) for k in sorted(kinds)),
        ]

    ours = []
    for tokens, ids in zip(corpus.masked(tokenizer, 128, texts, (0,)), clean, strict=True):
        assert tokens.targets == [ids[i] for i in tokens.positions]
        assert all(0 < i < len(ids) - 1 for i in tokens.positions)
        assert all(new == ids[i] or i in tokens.positions for i, new in enumerate(tokens.ids))
        ours += [(tokens.ids[i], ids[i]) for i in tokens.positions]
    chosen = stock["labels"] != -100
    theirs = list(
        zip(stock["input_ids"][chosen].tolist(), stock["labels"][chosen].tolist(), strict=True)
    )
    assert rates(ours) == pytest.approx([0.15, 0.8, 0.1, 0.1], abs=0.008)
    assert rates(ours) == pytest.approx(rates(theirs), abs=0.012)


def test_masks_follow_the_seed_and_a_mask_in_the_text_stays_text():
    def mask(seed, **options):
        return corpus.masked(make_wordpiece(), 128, ["a [MASK] [SEP] dog"] * 9, (seed,), **options)

    assert mask(0) == mask(0) != mask(1)
    assert 4 not in mask(0, rate=0)[0].ids and mask(0, rate=0)[0].ids.count(3) == 1
