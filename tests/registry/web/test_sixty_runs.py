"""The site with a study's worth of runs: copies of one real run, with other settings and scores."""

import json
import re
import shutil
import sqlite3

import pytest
import yaml
from playwright.sync_api import expect

import asyncrl
from asyncrl.registry.web.database import Database
from asyncrl.registry.web.listing import Search
from asyncrl.runs import tracking
from asyncrl.runs.record import Input, Outcome
from tests import browser, sharing, website

RATES = 0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03
ENVS = "CartPole-v1", "warehouse.envs.PickAndPlaceWithObstacles (max_steps=500 code 3fa9c2d1)"
NEEDLE, FAILED, EVALUATION = 17, 31, 60
NOTES = "Ran overnight on the Zürich cluster: 100% of seeds <b>converged</b>."


def id_of(number):
    return f"a{number:015x}"


def copies(real):
    """Run N has the seed N % 5 and the score 10 N. The first 30 are on CartPole."""
    made, starts = sharing.Made(), tracking.hashed(real.dir).starts
    config, runs = real.config, []
    for number in range(60):
        config["seed"], config["algo"]["lr"] = number % 5, RATES[number // 5 % 6]
        rows = (
            {"env_steps": 1000 * i, "return_mean": number * i, "learner/loss": 1 / i}
            for i in range(1, 11)
        )
        files = {
            "config.yaml": yaml.dump(config, Dumper=yaml.CSafeDumper).encode(),
            "metrics.jsonl": "".join(json.dumps(x) + "\n" for x in rows).encode(),
            f"modules/{'warehouse_' * 9}.py": b"x = '" + b"wide " * 60 + b"'",
        }
        name = "ppo-CartPole-v1" if number < 30 else "a_long_name_with_no_place_to_break_" * 3
        own = {"name": name, "env": ENVS[number // 30], "notes": NOTES * (number == NEEDLE)}
        runs.append(run := made.run(number, files, starts=starts, **own))
        status = "failed" if number == FAILED else "finished"
        run.outcome = Outcome(status, 10.0 * number, None, 40 + 7 * number, 10_000, 12.5)
    files = {"config.yaml": made.blobs[runs[NEEDLE].artifacts["config.yaml"]]}
    used = [Input(id_of(NEEDLE), "evaluated")]
    own = {"kind": "evaluation", "name": "ppo-CartPole-v1", "env": ENVS[0], "inputs": used}
    runs.append(run := made.run(EVALUATION, files, **own))
    run.outcome = Outcome("finished", 499.0, 2.0, 12, 10_000, 12.5)
    return runs, made


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("registry")
    small = {"launcher": "inline", "stop": {"steps": 1}, "eval": {"every": None}, "quiet": True}
    runs, made = copies(asyncrl.train("ppo", env="cartpole", run={"dir": folder / "run"}, **small))
    website.fill(folder, runs, made)
    return folder


@pytest.fixture(scope="module")
def site(folder):
    with website.serving(folder) as client:
        yield client


@pytest.fixture(scope="module")
def page():
    with browser.open_page() as page:
        yield page


def check_fit(page):
    """Nothing scrolls sideways, no name is squeezed, and each figure has come."""
    page.wait_for_load_state()
    assert (
        page.evaluate("""() => [...document.querySelectorAll('html, main *')].filter(x =>
        x.getBoundingClientRect().right > innerWidth
        || (x.matches('html, pre') && x.scrollWidth > x.clientWidth)
        || (x.matches('.name') && x.clientWidth < 190)
        || (x.matches('img') && !x.naturalWidth)
    ).map(x => x.outerHTML.slice(0, 80))""")
        == []
    ), page.url


def press(page, name, role="button"):
    with page.expect_navigation():
        page.get_by_role(role, name=name).first.click()
    check_fit(page)


@pytest.mark.parametrize("width", [1100, 390])
def test_one_run_is_found_among_sixty_and_compared_with_another(site, page, width):
    page.set_viewport_size({"width": width, "height": 800})
    page.goto(str(site.base_url))
    check_fit(page)
    rows = page.locator("tbody tr")
    expect(page.get_by_role("status")).to_contain_text("61 runs, page 1 of 2")

    page.get_by_role("searchbox").fill("zürich")
    page.get_by_label("kind").select_option("training")
    press(page, "Search")
    expect(rows).to_have_count(1)
    for text in (NOTES, "algo.lr=0.003", "seed=2", "170", "training, last 100 episodes"):
        expect(rows).to_contain_text(text)
    rows.get_by_role("checkbox").check()

    page.get_by_role("searchbox").fill("lr=1e-4")
    page.locator("[name=env]").select_option(ENVS[0])
    page.get_by_label("sort by").select_option("highest score")
    press(page, "Search")
    expect(rows).to_have_count(5)
    rows.first.get_by_role("checkbox").check()
    press(page, "Compare")

    scores = page.locator("td.score")
    expect(scores).to_have_text(
        ["40 training, last 68 episodes", "170 training, last 100 episodes"]
    )
    expect(page.get_by_text(NOTES)).to_be_visible()
    differences = [" ".join(x.split()) for x in page.locator("#differences tr").all_inner_texts()]
    assert differences == ["algo.lr A 0.0001 B 0.003", "seed A 4 B 2"]
    page.get_by_label("metric").select_option("learner/loss")
    press(page, "Draw")
    expect(page.get_by_role("img", name="learner/loss by env steps")).to_be_visible()


@pytest.mark.parametrize("width", [1000, 390])
def test_seeds_are_grouped_and_every_other_page_fits(site, page, width):
    page.set_viewport_size({"width": width, "height": 800})
    page.goto(f"{site.base_url}/?view=groups&sort=lowest&kind=training")
    check_fit(page)
    rows = page.locator("tbody tr")
    expect(rows).to_have_count(12)
    expect(rows.nth(0).locator(".score")).to_have_text(
        "20 (3.3333 to 36.667) training, last 40 to 68 episodes"
    )
    expect(rows.nth(6)).to_contain_text("1 left out")
    for number in (0, 1, 6):
        rows.nth(number).get_by_role("checkbox").check()
    press(page, "Compare")
    expect(page.get_by_role("heading", name="Comparison of 15 runs")).to_be_visible()
    expect(page.get_by_text(f"Left out: {id_of(FAILED)} (failed)")).to_be_visible()
    press(page, "Choose other runs", "link")
    expect(page.get_by_role("checkbox", checked=True)).to_have_count(3)

    press(page, "CartPole-v1", "link")
    for text in (NOTES, "499 evaluation, 12 episodes", "algo.lr=0.003"):
        expect(rows.first).to_contain_text(text)
    press(page, "ppo-CartPole-v1", "link")
    for text in (NOTES, "499 evaluation, 12 episodes"):
        expect(page.locator("main")).to_contain_text(text)
    long = f"/runs/{id_of(59)}"
    for path in (long, f"{long}/code", f"/leaderboard?env={ENVS[1]}", f"/compare?run={'x' * 99}"):
        page.goto(f"{site.base_url}{path}")
        check_fit(page)


def found(site, **query):
    text = site.get("/", params=query).raise_for_status().text
    return [int(x, 16) for x in re.findall(r'class="name"><a href="./runs/a(\w+)"', text)]


def test_searches_filters_sorts_and_pages_give_just_the_right_runs(site):
    assert found(site) + found(site, page=2) == list(range(60, -1, -1))
    assert found(site, q="ALGO.LR=3e-2  seed=1", sort="oldest") == [26, 56]
    assert found(site, q="lr=0.000") == found(site, q="seed=10") == []
    assert found(site, q="100%") == found(site, q="<b>") == [EVALUATION, NEEDLE]
    assert found(site, q=id_of(42)) == [42]
    assert found(site, status="failed", algorithm="PPO") == [FAILED]
    assert found(site, env=ENVS[0], sort="highest")[:3] == [EVALUATION, 29, 28]
    for text in ("%%", "' OR 1=1 --", "\0"):
        assert found(site, q=text) == found(site, env=text) == []


def test_a_group_that_a_search_finds_keeps_all_its_seeds(site):
    text = site.get("/", params={"q": id_of(4), "view": "groups"}).text
    assert "1 group." in text and "<strong>20</strong>" in text


def test_ticks_outlast_a_change_of_page(site):
    text = site.get("/", params={"run": [id_of(0), id_of(59)], "page": 2}).text
    assert sorted(re.findall(r'value="(\w+)"[^>]* checked', text)) == [id_of(0), id_of(59)]


def test_a_new_search_from_a_later_page_starts_at_its_first(site, page):
    status = page.get_by_role("status")
    page.goto(f"{site.base_url}/")
    page.get_by_role("searchbox").fill("zürich")
    press(page, "Next")
    expect(status).to_contain_text("2 runs.")
    page.goto(f"{site.base_url}/")
    page.get_by_label("sort by").select_option("oldest")
    press(page, "Next")
    expect(status).to_contain_text("page 1 of 2")
    press(page, "Next")
    expect(status).to_contain_text("page 2 of 2")
    assert found(site, q=id_of(42), page=2) == [42]


def test_ticks_outlast_a_change_of_a_leaderboards_page(page, tmp_path):
    made = sharing.Made()
    website.fill(tmp_path, [made.run(i, score=float(i)) for i in range(52)], made)
    with website.serving(tmp_path) as site:
        page.goto(f"{site.base_url}/leaderboard?env=Env-v0")
        for name in ("Next", "Previous"):
            page.locator("tbody").get_by_role("checkbox").first.check()
            with page.expect_navigation():
                page.get_by_text(name).click()
        expect(page.get_by_role("checkbox", checked=True)).to_have_count(2)
        press(page, "Compare")
        assert sorted(page.locator("td.score strong").all_inner_texts()) == ["1", "51"]


def test_a_tick_by_the_start_of_an_id_is_kept_and_an_unknown_one_is_named(site, tmp_path):
    website.fill(tmp_path, [(made := sharing.Made()).run(1)], made)
    with website.serving(tmp_path) as small:
        assert re.findall(r'value="(\w+)"[^>]* checked', small.get("/?run=a00000").text) == [
            id_of(1)
        ]
    assert "There is no run abcdef" in site.get("/?run=abcdef").text


def test_head_answers_as_get_does_without_a_body(site):
    run = f"/runs/{id_of(1)}"
    for path in ("/", "/?page=3", run, f"{run}/files/config.yaml", "/api/v1/runs", "/nowhere"):
        head, get = site.head(path), site.get(path)
        assert (head.status_code, head.content) == (get.status_code, b"")
        assert int(head.headers["content-length"]) == len(get.content)


@pytest.mark.parametrize(
    ("path", "status", "cause"),
    [
        ("/nowhere", 404, "There is no such page."),
        ("/runs/abcdef", 404, "There is no run abcdef."),
        ("/runs/a00000", 400, "Several runs start with a00000"),
        (f"/runs/{id_of(1)}/files/lost", 404, "no such file"),
        ("/leaderboard", 400, "env is wrong"),
        ("/leaderboard?env=<b>", 404, "no leaderboard of &lt;b&gt;"),
        ("/?page=0", 400, "page is wrong"),
        ("/?page=3", 404, "no page 3"),
        ("/?sort=id;DROP", 400, "cannot be sorted by"),
        (f"/?q={'a' * 201}", 400, "200 characters"),
        ("/compare", 400, "Tick from 1 to 200 runs"),
        ("/compare?group=none", 404, "no group of seeds"),
        (f"/compare?run={id_of(1)}&metric=loss", 400, "No run has a curve of loss"),
        pytest.param(f"/compare?{'run=1&' * 201}", 400, "at most 200", id="many"),
    ],
)
def test_a_bad_link_gets_a_page_that_says_why(site, path, status, cause):
    response = site.get(path)
    assert response.status_code == status and cause in response.text
    assert response.headers["content-type"].startswith("text/html")


def test_the_api_keeps_its_errors_in_json(site):
    for path, status in {"nowhere": 404, "runs/a00000": 400, "runs?limit=0": 422}.items():
        response = site.get(f"/api/v1/{path}")
        assert response.status_code == status and response.json()["detail"]


def test_a_database_of_format_2_becomes_searchable(folder, tmp_path):
    shutil.copytree(folder, old := tmp_path / "old")
    with sqlite3.connect(old / "registry.sqlite") as db:
        db.executescript("DROP TABLE listing; DROP TABLE details; PRAGMA user_version = 2")
    assert Database(old).count(Search("lr=1e-4")) == 10


def test_runs_whose_configs_cannot_be_read_are_listed_and_are_no_seeds_of_others(tmp_path):
    made, database = sharing.Made(), Database(tmp_path)
    configs = b"{", b"- 1", b"a: !!bool 2", b"a: &a [*a]", b"stop: {window: x}\n1: !!binary AA=="
    runs = [made.run(i, {"config.yaml": x}) for i, x in enumerate(configs)]
    for artifact, content in made.blobs.items():
        database.path(artifact.sha256).write_bytes(content)
    database.add(runs)
    assert len({x.group for x in database.search(Search(), 9)}) == len(configs)
