"""Which photos `eval` takes, and the number that it gives the class of each."""

import pytest

import clmlc
from clmlc.evaluation.classes import check_numbered_classes, number_classes
from clmlc.evaluation.dataset import find_samples
from tests.support.photos import touch


def labelled(folder, scores=100, rule=None, offset=None, **options):
    data = find_samples(folder, **options)
    numbers = number_classes(data, scores, rule, offset)
    return [(sample.path.name, numbers[sample.label]) for sample in data.samples]


def stops(message):
    return pytest.raises(clmlc.InputError, match=message)


def test_classes_go_by_sorted_name_or_by_number(tmp_path):
    touch(tmp_path, "a/train/x.jpg", "a/cat/y.JPEG", "a/labels.txt", "b/10/x.jpg", "b/2/deep/y.jpg")
    touch(tmp_path, "a/__background__/z.png", "a/__MACOSX/cat/y.JPEG")
    (tmp_path / "a" / "dog").mkdir()
    touch(tmp_path, "c/train/x/a.jpg", "c/cat/b.jpg")
    with stops("no split val"):
        labelled(tmp_path / "c", 2)
    assert labelled(tmp_path / "a", 4) == [("z.png", 0), ("y.JPEG", 1), ("x.jpg", 3)]
    assert labelled(tmp_path / "b") == [("x.jpg", 10), ("y.jpg", 2)]
    assert labelled(tmp_path / "c", 2, split=".") == [("b.jpg", 0), ("a.jpg", 1)]


def test_names_of_only_some_classes_need_the_models_list(tmp_path):
    touch(tmp_path, "cat/a.jpg", "dog/b.jpg")
    for offset in (None, 0):
        with stops("scores 3 classes, and 2 are named"):
            labelled(tmp_path, 3, offset=offset)
    assert labelled(tmp_path, 3, offset=1) == [("a.jpg", 1), ("b.jpg", 2)]
    (names := tmp_path / "labels.txt").write_text("dog\r\nbird\r\ncat\r\n\r\n", "utf-8-sig")
    assert labelled(tmp_path, 3, str(names)) == [("a.jpg", 2), ("b.jpg", 0)]
    for text, message in [("dog\ncat", "2 are named"), ("dog\ncat\ndog", "'dog'.* listed once")]:
        names.write_text(text)
        with stops(message):
            labelled(tmp_path, 3, str(names))


def test_a_list_beside_the_folders_must_not_contradict_their_order(tmp_path):
    touch(tmp_path, "cat/a.jpg", "dog/b.jpg")
    (tmp_path / "labels.txt").write_text("cat\ndog\n")
    assert labelled(tmp_path, 2) == [("a.jpg", 0), ("b.jpg", 1)]
    (tmp_path / "labels.txt").write_text("dog\ncat\n")
    with stops("not their classes in sorted order"):
        labelled(tmp_path, 2)
    assert labelled(tmp_path, 2, "sorted") == [("a.jpg", 0), ("b.jpg", 1)]


def test_numbered_folders_that_sort_otherwise_as_text(tmp_path):
    touch(
        tmp_path, *(f"{form.format(n)}/{n}.jpg" for n in range(12) for form in ("a/{}", "b/{:02}"))
    )
    as_text = [0, 1, 10, 11, 2, 3, 4, 5, 6, 7, 8, 9]
    assert labelled(tmp_path / "a", 12, "sorted") == [
        (f"{n}.jpg", i) for i, n in enumerate(as_text)
    ]
    assert labelled(tmp_path / "a", 12, "numbers") == [(f"{n}.jpg", n) for n in as_text]
    assert labelled(tmp_path / "b", 12) == [(f"{n}.jpg", n) for n in range(12)]


@pytest.mark.parametrize(
    ("names", "trained_on", "offset"),
    [(range(12), range(12), 0), ([2, 85], range(100), 0), (range(1, 11), range(1, 11), -1)],
)
def test_the_model_shows_whether_numbered_classes_were_sorted_as_text(names, trained_on, offset):
    numbers, as_text = {str(n): n + offset for n in names}, sorted(map(str, trained_on))
    check_numbered_classes(list(numbers.items()), numbers, len(as_text), offset)
    guesses = [(name, as_text.index(name)) for name in numbers]
    with stops(f"ambiguous.* but {len(names)} if .*--classes sorted .* --classes numbers"):
        check_numbered_classes(guesses, numbers, len(as_text), offset)


def test_a_table_of_photos_wins_over_folders(tmp_path):
    touch(tmp_path, "part1/a.jpg", "part2/b.jpg")
    (tmp_path / "Labels.CSV").write_text("part1/a.jpg,dog\nb.jpg,cat\n")
    assert labelled(tmp_path, 2) == [("a.jpg", 1), ("b.jpg", 0)]
    (tmp_path / "annotations.txt").write_text("a.jpg 0\nb.jpg 1\n")
    with stops("Choose .* with --labels"):
        labelled(tmp_path, 2)


def test_every_photo_has_a_class_unless_the_user_chose_the_table(tmp_path):
    touch(tmp_path, "0/a.jpg", "b.jpg")
    with stops("1 of 2 photos, such as .*b.jpg, are not in a class folder"):
        labelled(tmp_path)
    (table := tmp_path / "labels.csv").write_text("b.jpg,3\n")
    with stops("1 of 2 photos, such as .*a.jpg, are not in .*labels.csv"):
        labelled(tmp_path)
    assert find_samples(tmp_path, labels=table).unlisted == 1


def test_a_photo_counts_once_whatever_links_lead_to_it(tmp_path, monkeypatch):
    touch(tmp_path, "set/val/0/a.jpg")
    (tmp_path / "link").symlink_to("set")
    (table := tmp_path / "list").write_text(f"{tmp_path}/set/val/0/a.jpg,3\n")
    monkeypatch.chdir(tmp_path)
    assert labelled((tmp_path / "link").relative_to(tmp_path), labels=table) == [("a.jpg", 3)]
    (tmp_path / "set" / "val" / "1").symlink_to("0")
    with stops("again, through a link"):
        labelled(tmp_path / "set")


def test_splits(tmp_path):
    touch(tmp_path, "val/a.jpg", "train/b.jpg")
    (tmp_path / "val.txt").write_text("a.jpg 4\n")
    (tmp_path / "train.txt").write_text("train/b.jpg 5\n")
    (tmp_path / "few.txt").write_text("b.jpg 6\n")
    assert labelled(tmp_path) == [("a.jpg", 4)]
    assert labelled(tmp_path, split="train") == [("b.jpg", 5)]
    assert labelled(tmp_path, split="few") == [("b.jpg", 6)]
    (table := tmp_path / "all.csv").write_text("train/b.jpg,cat\nval/a.jpg,dog\n")
    assert labelled(tmp_path, 2, split="val", labels=table) == [("a.jpg", 1)]
    for labels in (None, table):
        with stops("no split 'nosuch'"):
            labelled(tmp_path, split="nosuch", labels=labels)
    with stops("val has no photos in .*train.txt"):
        labelled(tmp_path, split="val", labels=tmp_path / "train.txt")
    table.write_text("train/a.jpg,1\n")
    with stops("'train/a.jpg' is no photo"):
        labelled(tmp_path, split="val", labels=table)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("a 1.jpg 3\ncafé.PNG  0\n", "utf-8"),
        ("My photo labels\nfile label\na 1.jpg 3\ncafe\u0301.PNG  0\n", "utf-8"),
        ("file,label\r\na 1.jpg,3\r\ncafé.PNG,0\r\n,\r\n", "utf-8-sig"),
        ('sep=;\nMy photos;\n\n"Bild";"Klasse"\n"a 1.jpg";3,0\n café.png ;0', "cp1252"),
        ("a\u00a01.jpg|3.0E+00\ncafé.PNG|0\nTotal|3\n", "utf-8"),
        ("class\timage\r3\ta 1\r0\tcafé\r", "utf-16"),
        (",name,note,Label\n0,C:\\set\\a 1.jpg,x,3.0\n# rest\n1,café.PNG,,0.0\n", "utf-8"),
        ('#,file,label,note\n1,a 1.jpg,3,"two\nlines"\n"# so, on"\n2,café.PNG,0,\n', "utf-8"),
        (",label\na 1.jpg,3\n,label\ncafé.PNG,0\n", "utf-8"),
        ('file x label\n"a 1.jpg" 9 3\n#checked\ncafé.PNG 9 0\n', "utf-8"),
        ("My photo labels\na 1.jpg 3\ncafé.PNG 0\n", "utf-8"),
        ("path,filename,label,label_id\na 1.jpg,a 1.jpg,3,4\ncafé.PNG,café.PNG,0,1\n", "utf-8"),
        ("Rows,2\nfile,label,label_id\na 1,dog,3\ncafé,cat,0\n", "utf-8"),
    ],
)
def test_label_files_as_spreadsheets_save_them(tmp_path, text, encoding):
    touch(tmp_path, "a 1.jpg", "café.PNG")
    (tmp_path / "labels.csv").write_bytes(text.encode(encoding))
    assert labelled(tmp_path) == [("a 1.jpg", 3), ("café.PNG", 0)]


@pytest.mark.parametrize(
    "text",
    [
        ",file,label\n0,2.jpg,1\n1,0.jpg,0\n2,1.jpg,1\n",
        ",Bild,label\n0,2,1\n1,0,0\n2,1,1\n",
        "Unnamed: 0,id,image,label\n0,0,2,1\n1,1,0,0\n2,2,1,1\n",
        "x,file,label\n0,2.jpg,dog\n1,0.jpg,cat\n0,1.jpg,dog\n",
        "file,target,label,y\n2,0,dog,0\n0,1,cat,1\n1,0,dog,0\n",
        "file,label,tags\n2,1,0;1;2\n0,0,1|2\n1,1,\n",
        "1,2\n0,0\n1,1\n",
        "2.jpg snow owl\n0.jpg barn owl\n1.jpg snow owl\n",
        "sum,2.jpg\nminus,0.jpg\nsum,1.jpg\n",
    ],
)
def test_headings_decide_among_columns_that_look_alike(tmp_path, text):
    touch(tmp_path, "0.jpg", "1.jpg", "2.jpg")
    (tmp_path / "labels.csv").write_text(text)
    assert labelled(tmp_path, 2) == [("2.jpg", 1), ("0.jpg", 0), ("1.jpg", 1)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.jpg,1\nb.jpg,\n", "line 2: cannot read 'b.jpg'"),
        ("a.jpg,1\nb.jpg,n/a\n", "line 2: the class 'n/a'"),
        ("a.jpg,1\nAverage,1\n", "line 2: 'Average' is no photo"),
        ("a.jpg,1\n#N/A,1\n", "line 2: '#N/A' is no photo"),
        ("a.jpg,-1\n", "not a whole number"),
        ("a.jpg;1.000\n", "not a whole number"),
        ("file,label\na.jpg,1,000\n", "line 2: cannot read"),
        ("a.jpg,1,2\n", "2 columns"),
        ("file,class,target\na.jpg,1,2\n", "2 columns"),
        ("10,11\n11,10\n", "photos' column"),
        (",label\n10,0\n11,1\n", "photos' column"),
        ('file,label,note\na.jpg,1,"dark\nb.jpg,0,\n10.jpg,1,"ok"\n', "line 2: a quote"),
        ('a.jpg,"cat\n' + "b.jpg,dog\n" * 20_000, "line 1: a quote"),
        ("a.jgp,1\nb.jpg,0\n", "line 1: 'a.jgp 1' is neither"),
        ("a.jgp,cat\nb.jpg,cat\n10.jpg,dog\n", "line 1: 'a.jgp cat' is neither"),
        ("a.jgp,owl\nb.jpg,cat\n10.jpg,dog\n", "line 1: 'a.jgp owl' is neither"),
        ("a.jpg;1\nb.jpg,0\n10.jpg,0\n", "line 2: cannot read 'b.jpg,0'"),
        ("10.jgp,10\n11.jpg,11\n", "line 1: .10.jgp. is no photo"),
        ("a.jpg 1\nb.jpg,0\n10.jpg,0\n", "line 1: 'a.jpg 1' is neither"),
        ("id,Bild,label\n10,11.jpg,0\n11,10.jpg,1\n", "photos' column"),
        ("x,file,label\n10,9,0\n11,8,1\n", "line 2: '9' is no photo"),
        ("a.jpg,1\nTotal,1\nb.jpg,0\n", "line 2: 'Total' is no photo"),
        ("9,0\n10,1\n11,1\n", "line 1: '9 0' is neither"),
        ("8,miss\n9,target\n10,miss\n11,target\n", "line 1: '8 miss' is neither"),
        ("id,label\n9,0\n10,1\n", "line 2: '9' is no photo"),
        ("label,file\n0,щи.jpg\n1,a.jpg\n", "line 2: .* is no photo that is there.*UTF-8"),
        ("a.jpg,щи\nb.jpg,ёж\n", "depends on its code page"),
        ("a.jpg,1\nb.jpg,0\nA,1\n", "line 3: 'A' repeats the photo of line 1"),
        ("a.jpg,cat\nb.jpg,Cat\n", "'Cat' and 'cat'"),
        ("c.jpg,1\n", "line 1: 'c.jpg' is no photo"),
        ("d,1\n", "could be .*d.jpg or .*d.png"),
        ("cat\ndog\n", "names no photos"),
        ("PK\x03\x04", "Save its sheet as CSV"),
    ],
    ids=lambda value: value[:24],
)
def test_doubtful_label_files_stop_the_run(tmp_path, text, message):
    touch(tmp_path, "a.jpg", "b.jpg", "09.jpg", "10.jpg", "11.jpg", "щи.jpg", "d.jpg", "d.png")
    (tmp_path / "list").write_text(text, "cp1251")
    with stops(message):
        labelled(tmp_path, 2, labels=tmp_path / "list")
