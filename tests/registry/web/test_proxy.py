"""The site behind a real nginx that ends HTTPS, on loopback."""

import json
import re
import shlex
import socket
from urllib.parse import urljoin

import httpx
import pytest
from playwright.sync_api import expect

import asyncrl
from asyncrl.registry.transfer import open_store
from tests import browser, sharing, website

HEADERS = "proxy_set_header Host $http_host; proxy_set_header X-Forwarded-Proto $scheme;"
ADVISED = f"client_max_body_size 2g; {HEADERS} proxy_set_header X-Forwarded-Prefix /team/rl;"
PROXIES = {
    "with its default Host": ("", ""),
    "from another address": ("", f"{HEADERS} proxy_bind 127.0.0.2;"),
    "under a prefix": ("/team/rl", ""),
    "with a Host that has no port": ("/rl", HEADERS.replace("$http_host", "$host")),
    "with no sign of itself": ("/rl", 'proxy_http_version 1.1; proxy_set_header Connection "";'),
    "as the docs advise": ("/team/rl", ADVISED),
}
CONFIG = """
daemon off; master_process off; pid nginx.pid; events {{}}
http {{
    access_log off;
    client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp;
    scgi_temp_path temp; uwsgi_temp_path temp;
    server {{
        listen 127.0.0.1:{port} ssl; ssl_certificate cert.pem; ssl_certificate_key key.pem;
        location {prefix}/ {{ proxy_pass {inner}/; {lines} }}
    }}
}}
"""


@pytest.fixture
def proxy(url, shell, tmp_path, monkeypatch):
    """Starts nginx in one of those ways, and gives the registry's public URL."""
    key = "-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -keyout key.pem"
    certificate = "-x509 -out cert.pem -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    shell("openssl", "req", *key.split(), *certificate.split())
    for name in ("SSL_CERT_FILE", "GIT_SSL_CAINFO"):
        monkeypatch.setenv(name, str(tmp_path / "cert.pem"))

    def start(way):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        prefix, lines = PROXIES[way]
        config = CONFIG.format(port=port, prefix=prefix, inner=url, lines=lines)
        (tmp_path / "nginx.conf").write_text(config)
        nginx = shell.start("/usr/sbin/nginx", "-p", tmp_path, "-c", "nginx.conf")
        shell.wait_until(lambda: nginx.poll() is not None or nginx.net_connections())
        assert nginx.poll() is None, nginx.stderr.read()
        return f"https://127.0.0.1:{port}{prefix}"

    return start


@pytest.fixture(scope="module")
def page():
    with browser.open_page(ignore_https_errors=True) as page:
        yield page


def publish(place, **files):
    metrics = "".join(json.dumps({"env_steps": i, "return_mean": i}) + "\n" for i in range(3))
    files |= {"metrics.jsonl": metrics.encode(), "modules/own.py": b"x = 1", "video.gif": b"GIF"}
    run = (made := sharing.Made()).run(1, files, versions=["walker:v1"])
    open_store(place).add([run], made)
    return run.id


@pytest.mark.parametrize("way", PROXIES)
def test_the_pull_command_that_a_reader_sees_works_from_outside(proxy, page, way, tmp_path):
    id = publish(public := proxy(way))
    page.goto(f"{public}/")
    page.get_by_role("link", name="made").click()
    expect(command := page.locator("pre").first).to_contain_text(f"--from {public} --into")
    words = shlex.split(command.inner_text().splitlines()[0])
    assert asyncrl.pull(words[2], words[4], tmp_path / "pulled").id == id


@pytest.mark.parametrize(
    ("way", "is_told"),
    [
        ("with its default Host", False),
        ("under a prefix", False),
        ("from another address", True),
        ("as the docs advise", True),
    ],
)
def test_without_scripts_the_pull_command_never_names_the_inner_address(proxy, url, way, is_told):
    id = publish(public := proxy(way))
    text = httpx.get(f"{public}/runs/{id}").text
    assert url not in text and f"--from {public if is_told else 'REGISTRY_URL'} --into" in text


def test_without_a_proxy_the_pull_command_names_the_server(site, url):
    assert f"--from {url} --into" in site.get(f"/runs/{publish(url)}").text


def test_under_a_prefix_every_link_form_figure_and_redirect_stays_within_the_site(proxy):
    id = publish(public := proxy("under a prefix"))
    starts = "", "?view=groups", f"compare?run={id}", f"runs/{id}/", "api/v1/runs/?limit=1"
    due, seen = [f"{public}/{x}" for x in starts], set()
    with httpx.Client(follow_redirects=True, timeout=60) as client:
        lost = client.get(f"{public}/runs/{id}/files/a/b")
        (home,) = {urljoin(str(lost.url), x) for x in re.findall('href="(.*?)"', lost.text)}
        assert (lost.status_code, home) == (404, f"{public}/")
        for address in due:
            response = client.get(address).raise_for_status()
            assert str(response.url).startswith(f"{public}/")
            text = response.text if "html" in response.headers["content-type"] else ""
            for kind, link in re.findall(r'(href|src|action)="(.*?)"', text):
                target = urljoin(str(response.url), website.text_of(link))
                assert target.startswith(f"{public}/")
                if kind != "action" and target not in seen:
                    seen.add(target)
                    due.append(target)
        api = client.get(described := f"{public}/api/v1/openapi.json").json()
    assert urljoin(described, api["servers"][0]["url"]) == f"{public}/"
    for part in ("leaderboard", "/code", "curve.png", "curves.png", "video.gif", "group="):
        assert any(part in x for x in seen), part


def test_agents_come_from_a_registry_under_a_prefix(proxy):
    publish(public := proxy("under a prefix"))
    assert asyncrl.list_agents(public) == ["walker"]
    with pytest.raises(asyncrl.ConfigError, match="cannot be fetched"):
        asyncrl.list_agents(f"{public}/elsewhere")


def test_an_upload_that_the_proxy_refuses_names_its_limit(proxy):
    with pytest.raises(asyncrl.ConfigError, match="client_max_body_size"):
        publish(proxy("under a prefix"), weights=bytes(2 << 20))
    assert publish(proxy("as the docs advise"), weights=bytes(2 << 20))
