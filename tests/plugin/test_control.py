"""Which orders are read, and who may add a drafter."""

import pytest

import spectre
from rigs.servers import free_port
from spectre.host.release import VERSION
from spectre.link.orders import Order, Refusal, read_order
from spectre.plugin.control.permission import check_additions, is_local
from spectre.settings import Settings

HERE, ELSEWHERE = "localhost:30009", "drafters.test:30009"


@pytest.mark.parametrize(
    ("address", "settings", "is_admin", "local", "refusal"),
    [
        (HERE, {}, False, True, None),
        (HERE, {}, False, False, "from beyond loopback"),
        (ELSEWHERE, {}, False, True, "--spectre-insecure"),
        (ELSEWHERE, {"insecure": True}, False, True, None),
        (ELSEWHERE, {"insecure": True}, False, False, "from beyond loopback"),
        (HERE, {}, True, False, None),
        (ELSEWHERE, {}, True, False, "--spectre-keys"),
        (ELSEWHERE, {"insecure": True}, True, False, None),
        (ELSEWHERE, {"keys": "folder"}, False, False, None),
    ],
)
def test_who_may_add_a_drafter(address, settings, is_admin, local, refusal):
    def reason(order):
        try:
            check_additions(order, Settings("target", **settings), is_admin=is_admin, is_local=local)
        except Refusal as error:
            return str(error)

    given = reason(Order(add_drafters=(HERE, address)))
    assert refusal in given if refusal else given is None
    assert reason(Order(speculation=False, remove_drafters=(address,))) is None


@pytest.mark.parametrize(
    ("peer", "header", "expected"),
    [
        ("127.0.0.1", "Host", True),
        ("::ffff:127.0.0.1", "Host", True),
        ("198.18.0.9", "Host", False),
        ("", "Host", False),
        ("127.0.0.1", "X-Forwarded-For", False),
        ("::1", "origin", False),
    ],
)
def test_a_caller_behind_a_proxy_or_in_a_browser_is_not_local(peer, header, expected):
    assert is_local(peer, [header]) == expected


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (b"", "cannot read"),
        (b"\xff", "cannot read"),
        (b"[1]", "cannot read"),
        (b'{"speculation": "off"}', "cannot read"),
        (b'{"width\\n": 4}', "cannot read"),
        (b"{}", "nothing to change"),
        (b'{"mode": "fast\\n"}', "must be one of"),
        (b'{"add_drafters": ["a:0"]}', "HOST:PORT"),
        (b'{"add_drafters": ["a\\u001b:1"]}', "HOST:PORT"),
        (b'{"remove_drafters": ["%s:1"]}' % (b"a" * 300), "HOST:PORT"),
    ],
)
def test_a_bad_order_gets_one_plain_line(text, reason):
    with pytest.raises(Refusal, match=reason) as refusal:
        read_order(text)
    assert str(refusal.value).isprintable()


@pytest.mark.parametrize("role", ["target", "draft"])
def test_an_admin_key_that_several_workers_would_not_check_is_refused(role):
    def given(**flags):
        return spectre.server_args(role, model_path="any", zmq_port=free_port(), **flags)

    assert given(admin_api_key="key").admin_api_key and given(tokenizer_worker_num=2).tokenizer_worker_num
    if VERSION == "0.5.23":
        with pytest.raises(spectre.SettingsError, match="drop --tokenizer-worker-num"):
            given(admin_api_key="key", tokenizer_worker_num=2)
    else:
        assert given(admin_api_key="key", tokenizer_worker_num=2).admin_api_key
