"""Filling collections: from a folder, over the admin API, and from an export."""

import os
from pathlib import Path

import pytest

from chatsvc.domain.errors import InvalidRequest
from chatsvc.knowledge.sync import FolderSync
from tests.support import uploads
from tests.support.api import of_type, ok, refusal

DOCUMENTS = "admin/knowledge/help/documents"


def sync(stack, folder, *options):
    return stack.run("knowledge", "sync", "help", folder, *options)


def counts(run):
    return {name: int(count) for name, count in map(str.split, run.stdout.split(", ")) if int(count)}


def test_a_sync_makes_the_collection_equal_to_the_folder_and_a_second_one_reads_nothing(
    stack, desk, folder, monkeypatch
):
    (folder / "laptop-care.md").unlink()
    (folder / "password.md").write_text("Ask us.")
    (folder / "new.html").write_text("<html><title>Gift cards</title><body><p>They never expire.</p></body></html>")
    (folder / "logo.png").write_bytes(uploads.image())
    (folder / ".DS_Store").write_bytes(b"\0\1")
    os.utime(folder / "发票.md", (0, 0))
    assert counts(sync(stack, folder)) == {"added": 1, "changed": 1, "unchanged": 6, "removed": 1, "skipped": 1}
    titles = {it["id"]: it["title"] for it in desk.admin.all(DOCUMENTS, limit=3)}
    assert (len(titles), titles["new.html"], titles["password.md"]) == (8, "Gift cards", "password")
    versions, read, read_bytes = stack.sql("SELECT version FROM collections"), [], Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read.append(path) or read_bytes(path))
    assert counts(sync(stack, folder)) == {"unchanged": 8, "skipped": 1}
    assert [it for it in read if it.is_relative_to(folder)] == []
    assert stack.sql("SELECT version FROM collections") == versions


def test_each_file_that_cannot_be_read_is_reported_and_the_rest_go_on(lite, folder):
    api = lite.start()
    sync(lite, folder)
    (folder / "broken.pdf").write_bytes(b"%PDF-1.4 nothing")
    (folder / "password.md").write_bytes(b"")
    (folder / "link.md").symlink_to("nowhere")
    (folder / "old.txt").write_bytes("运费由商家承担，请保留快递单据，我们会在三个工作日内退还。".encode("gbk"))
    run = sync(lite, folder)
    assert (run.exit_code, counts(run)) == (1, {"added": 1, "unchanged": 7, "unreadable": 3})
    for line in ("broken.pdf: it ", "link.md: No such", "password.md: it is empty. Its earlier", "old.txt: Its encod"):
        assert line in run.stderr
    assert "Reset your" in ok(api.admin.get(f"{DOCUMENTS}/password.md"))["text"]
    assert "运费由商家承担" in lite.run("knowledge", "search", "help", "运费谁出？").stdout


def test_a_folder_that_is_missing_or_holds_no_documents_removes_nothing(lite, folder, tmp_path):
    (folder / "returns").rename(tmp_path / "mounted")
    (folder / "returns").symlink_to(tmp_path / "mounted")
    (folder / "loop").symlink_to(".")
    assert counts(sync(lite, folder)) == {"added": 8}
    (tmp_path / "mounted").rename(tmp_path / "unmounted")
    assert counts(sync(lite, folder)) == {"unchanged": 6, "unreadable": 1}
    for name in ("logo.png", "broken.pdf"):
        (other := tmp_path / name).mkdir()
        (other / name).write_bytes(b"%PDF-1.4 nothing")
        assert sync(lite, other).exit_code != 0
    assert lite.run("knowledge", "list").stdout.splitlines()[1].split()[:2] == ["help", "8"]


def test_front_matter_is_yaml_and_other_text_between_rules_is_kept(lite, tmp_path):
    (folder := tmp_path / "a").mkdir()
    (folder / "a.md").write_text("---\ntitle: >-\n  Two\n  lines\nurl: https://shop.example/a # main\n---\nText")
    (folder / "b.md").write_text("---\nWarning: never microwave it.\n---\nText")
    sync(lite, folder, "--url-prefix", "https://shop.example/docs")
    first, second = (ok(lite.start().admin.get(f"{DOCUMENTS}/{it}.md")) for it in "ab")
    assert (first["title"], first["url"], first["text"]) == ("Two lines", "https://shop.example/a", "Text")
    assert (second["url"], "never microwave" in second["text"]) == ("https://shop.example/docs/b.md", True)


def test_a_mistaken_command_changes_nothing(lite, folder, tmp_path):
    sync(lite, folder, "--url-prefix", "https://shop.example/help/")
    (empty := tmp_path / "empty").mkdir()
    assert "has no files" in sync(lite, empty).stderr
    assert "url_prefix" in sync(lite, folder, "--url-prefix", "javascript:").stderr
    assert "name" in lite.run("knowledge", "sync", "a/b", folder).stderr
    assert "no collection called 'hlep'" in lite.run("knowledge", "search", "hlep", "x").stderr
    assert lite.run("knowledge", "list").stdout.splitlines()[1].split()[:2] == ["help", "8"]
    assert "Returning a phone" in lite.run("knowledge", "list", "help").stdout
    assert "https://shop.example/help/%E5%8F%91%E7%A5%A8.md" in [it["url"] for it in lite.start().admin.all(DOCUMENTS)]


def test_readers_see_all_of_a_sync_or_none_and_one_that_was_cut_short_is_taken_up(stack, desk, folder, model):
    def days():
        desk.session().say("Can I return a phone or a laptop?")
        return [it for it in ("14", "30", "7", "60") if f"within {it} days" in model.said[-1]]

    def begin():
        return FolderSync(stack.service.stores.articles, stack.service.settings.limits, "help", folder).run()

    for name, old, new in (("phones", "14", "7"), ("laptops", "30", "60")):
        (path := folder / "returns" / f"{name}.md").write_text(path.read_text().replace(old, new))
    cut_short = begin()
    assert [(next(cut_short), days())[1] for _ in range(8)] == [["14", "30"]] * 8
    cut_short.close()
    staged = stack.sql("SELECT key FROM articles WHERE NOT is_published ORDER BY key")
    assert counts(sync(stack, folder)) == {"changed": 2, "unchanged": 6}
    assert days() == ["7", "60"]
    assert (
        stack.sql("SELECT key FROM articles WHERE id IN ('returns/phones.md', 'returns/laptops.md') ORDER BY key")
        == staged
    )

    (folder / "new.md").write_text("New.")
    racing = begin()
    next(racing)
    ok(desk.admin.request("PUT", f"{DOCUMENTS}/laptop-care.md", {"text": "Put meanwhile."}))
    with pytest.raises(InvalidRequest, match="Run the sync again"):
        list(racing)
    assert len(desk.admin.all(DOCUMENTS)) == 8


def test_admins_manage_documents_and_reviewers_read_them(stack, logged):
    api = stack.start(profile={"knowledge": ["help"]})
    path, reviewer = f"{DOCUMENTS}/faq/gifts", api.signed_in("rita", "reviewer")
    body = {"title": "Gifts", "text": "We wrap gifts.", "url": "https://shop.example/gifts"}
    assert [it.request("PUT", path, body).status_code for it in (api, reviewer)] == [403, 403]
    assert (
        ok(api.admin.request("PUT", path, body)) == ok(reviewer.get(path)) == body | {"id": "faq/gifts", "warnings": []}
    )
    [listed] = ok(reviewer.get("admin/knowledge"))["items"]
    assert (listed["name"], listed["documents"], listed["profiles"]) == ("help", 1, ["default"])
    assert len(of_type(api.session().say("Do you wrap gifts?"), "source")) == 1
    for bad in ({"text": " "}, {"text": "\0"}, body | {"url": "javascript:alert(1)"}):
        assert refusal(api.admin.request("PUT", path, bad))[0] == 422
    assert [it.delete(path).status_code for it in (reviewer, api.admin, api.admin)] == [403, 204, 404]
    assert of_type(api.session().say("Do you wrap gifts?"), "source") == []
    assert api.admin.delete("admin/knowledge/other/documents/x").status_code == 404
    assert [it.get("admin/knowledge/other/documents").status_code for it in (api, reviewer)] == [403, 404]
    assert {"put_document", "delete_document"} <= {it.get("action") for it in logged}


def test_an_export_of_everything_restores_the_collections(stack, desk, tmp_path):
    before, file = desk.admin.all(DOCUMENTS), tmp_path / "all.jsonl"
    file.write_bytes(desk.admin.get("admin/export").content)
    assert desk.admin.get("admin/export", user="alice").content == b""
    stack.run("knowledge", "remove", "help", "--yes")
    assert (ok(desk.admin.get("admin/knowledge"))["items"], stack.sql("SELECT count(*) FROM chunks")) == ([], [(0,)])
    assert "articles 8" in stack.run("archive", "import", file).stdout
    assert desk.admin.all(DOCUMENTS) == before
    assert of_type(desk.session().say("Reset my password?"), "source")[0]["id"] == "password.md"
    ok(desk.admin.request("PUT", f"{DOCUMENTS}/password.md", {"text": "Newer."}))
    again = stack.run("archive", "import", file)
    assert ("skipped 7, refused 1" in again.stdout, "another password.md" in again.stderr) == (True, True)


def test_a_table_that_is_put_with_windows_line_ends_keeps_its_header_in_each_chunk(lite, model):
    rows = ["| Item | Fee |", "|---|---|", *(f"| kettle{n} | {n} euros |" for n in range(200))]
    api = lite.start(profile={"knowledge": ["help"]})
    ok(api.admin.request("PUT", "admin/knowledge/help/documents/fees", {"text": "\r\n".join(rows)}))
    api.session().say("kettle190?")
    assert all(it in model.said[-1] for it in ("| Item | Fee |", "190 euros"))
