"""The environments `openenv` and `mcp`, against real servers on loopback."""

import asyncio
import socket
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import psutil
import pytest
import torch

from framework.core import ConfigError, UserError
from framework.core.errors import StepNotTaken
from framework.rl import play as playing
from framework.rl.environments import EnvironmentFault
from framework.rl.environments.mcp import McpServer
from framework.rl.environments.openenv import OpenEnvServer
from framework.rl.environments.openenv_actions import ActionSchema, observation_text
from tests.rl.real_servers import command, running
from tests.support import online, oracle, tiny
from tests.support.episodes import Table, call
from tests.support.runs import assistant, logged, read_log, user, weights

SECRET = "plain-looking-words"
SHORT_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }}: {{ tool.function.description }}{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% for call in m.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.fixture(scope="module")
def openenv():
    with running("openenv") as url:
        yield url


@pytest.fixture(scope="module")
def mcp():
    with running("mcp") as url:
        yield f"{url}/mcp"


def run(coroutine):
    """A deadlock fails the test."""
    return asyncio.run(asyncio.wait_for(coroutine, 60))


@asynccontextmanager
async def episode(server, seed=0, **row):
    session = server.session()
    try:
        await session.open()
        session.opening = await session.reset(row, seed)
        yield session
    finally:
        await session.end()


def play(server, *moves, **row):
    """Return the session and its answer to each move, which is a reply, or a tool's name and arguments."""

    async def answers():
        async with episode(server, **row) as session:
            return session, [await (session.step(one) if isinstance(one, str) else session.call(*one)) for one in moves]

    return run(answers())


def names(tools):
    return [tool["function"]["name"] for tool in tools]


@pytest.mark.parametrize(
    ("field", "reply", "value"),
    [
        ({"type": "string"}, " 12\n", "12"),
        ({"type": "string"}, '{"other": 1}', '{"other": 1}'),
        ({"type": "string"}, '```json\n{"it": "a"}\n```', "a"),
        ({"anyOf": [{"$ref": "#/$defs/Way"}, {"type": "null"}]}, "1", "1"),
        ({"type": "integer"}, "12", 12),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "integer"}, "9" * 5000, "9" * 5000),
        ({"type": "array"}, "[" * 5000, "[" * 5000),
    ],
    ids=range(8),
)
def test_a_reply_is_the_value_of_the_actions_one_field(field, reply, value):
    schema = {"properties": {"metadata": {}, "it": field}, "$defs": {"Way": {"type": "string"}}}
    assert ActionSchema(schema).from_reply(reply) == {"it": value}


def test_an_observation_is_shown_without_its_metadata():
    seen = {"city": "Zürich", "left": 2, "metadata": {"solution": 1}}
    assert observation_text(seen, None) == '{"city": "Zürich", "left": 2}'
    assert observation_text(seen, ["city"]) == "Zürich"


@pytest.mark.slow
class TestOpenEnv:
    def test_replies_are_actions_until_done(self, openenv):
        assert run(OpenEnvServer(f"{openenv}/words").describe()) == []
        session, answers = play(OpenEnvServer(f"{openenv}/words"), "abc", "de", seed=7, topic="cats", other=b"")
        assert (session.opening, answers, session.is_done) == ("\n\ncats 7", ["turn 1", None], True)
        assert session.get_reward() == pytest.approx(0.5)
        as_websocket = OpenEnvServer(f"{openenv.replace('http', 'ws')}/words/ws", reward="last")
        assert play(as_websocket, "abc", "de", topic=None)[0].get_reward() == 0.2

    def test_an_action_of_several_fields_is_a_tool(self, openenv):
        (tool,) = run(OpenEnvServer(f"{openenv}/board").describe())
        assert (tool["function"]["name"], tool["function"]["description"]) == ("act", "Moves the piece.")
        assert list(tool["function"]["parameters"]["properties"]) == ["way", "steps"]
        moves = [{"way": "up", "steps": 1}, {"way": "left"}, {"way": "right", "steps": "2"}]
        server = OpenEnvServer(f"{openenv}/board", unfinished_reward=-10)
        session, answers = play(server, *[("act", move) for move in moves], "I give up.")
        assert answers == [
            ("Error: way: Input should be 'left' or 'right'", True),
            ("Error: steps: Field required", True),
            ("at 2", False),
            None,
        ]
        assert (session.is_done, session.get_reward()) == (False, -11)

    def test_a_model_without_tools_may_write_json(self, openenv):
        server = OpenEnvServer(f"{openenv}/board", actions="text", unfinished_reward=-10)
        session, answers = play(server, "right", '{"way": "right", "steps": 3}')
        assert '"enum": ["left", "right"]' in session.opening
        assert (answers, session.get_reward()) == (["Error: the reply should be a JSON object", None], -1)

    def test_mcp_tools_are_called_as_steps(self, openenv):
        assert names(run(OpenEnvServer(f"{openenv}/till").describe())) == ["add"]
        moves = [("add", {"amount": amount}) for amount in (2, "many", 3)]
        session, (first, wrong, last) = play(OpenEnvServer(f"{openenv}/till"), *moves)
        assert (session.opening, first, wrong[1], last) == (None, ("2", False), True, ("5", False))
        assert (session.is_done, session.get_reward()) == (True, 1)

    @pytest.mark.parametrize(("word", "message"), [("raise", r"illegal word.*step_errors"), ("bug", "valid string")])
    def test_the_servers_own_errors_are_faults(self, openenv, word, message):
        with pytest.raises(EnvironmentFault, match=message):
            play(OpenEnvServer(f"{openenv}/words"), word)

    def test_exceptions_can_be_declared_the_models(self, openenv):
        server = OpenEnvServer(f"{openenv}/words", step_errors="model")
        assert play(server, "raise", "a")[1] == ["Error: illegal word", "turn 1"]

    @pytest.mark.parametrize(("path", "capacity"), [("words", 1), ("board", 3)])
    def test_two_processes_share_fewer_sessions_than_they_have_episodes(self, openenv, path, capacity):
        active = set()
        counts = []

        async def one(server):
            async with episode(server) as session:
                active.add(session)
                await asyncio.sleep(0.05)
                answer = await session.step('{"way": "right", "steps": 1}')
                counts.append(len(active))
                active.remove(session)
                return answer

        async def all_of_them():
            servers = [OpenEnvServer(f"{openenv}/{path}", actions="text") for _ in range(2)]
            return await asyncio.gather(*map(one, servers * 5))

        assert run(all_of_them()) == ["turn 1" if path == "words" else "at 1"] * 10
        assert max(counts) == capacity

    def test_a_session_that_another_client_keeps_is_not_awaited_for_ever(self, openenv):
        async def both():
            async with episode(OpenEnvServer(f"{openenv}/words")):
                await OpenEnvServer(f"{openenv}/words", max_wait=0.1).session().open()

        with pytest.raises(EnvironmentFault, match="max_concurrent_envs"):
            run(both())

    def test_a_server_that_never_answers_fails_all_who_wait_at_once(self):
        async def all_of_them(server):
            async def one():
                async with server.queue.session(0.5, 5):
                    pass

            return await asyncio.gather(*(one() for _ in range(200)), return_exceptions=True)

        with socket.create_server(("127.0.0.1", 0)) as silent:
            faults = run(all_of_them(OpenEnvServer(f"http://127.0.0.1:{silent.getsockname()[1]}", max_sessions=1)))
        assert ["has not answered" in str(fault) for fault in faults] == [True] * 200

    def test_a_lost_session_is_not_replaced_by_a_fresh_one(self, openenv):
        async def go_on():
            async with episode(OpenEnvServer(f"{openenv}/till")) as session:
                await session.call("add", {"amount": 1})
                await session._client._ws.close()
                await session.call("add", {"amount": 1})

        with pytest.raises(EnvironmentFault) as caught:
            run(go_on())
        assert caught.value.retry

    @pytest.mark.parametrize(
        ("path", "options", "message"),
        [
            ("till", {"actions": "text"}, "takes no text"),
            ("till", {"tools": ["ad"]}, "Did you mean 'add'"),
            ("words", {"tools": ["add"]}, "no MCP tools"),
            ("words", {"observation": ["txt"]}, "Did you mean 'text'"),
        ],
    )
    def test_options_that_do_not_fit_the_server_are_refused(self, openenv, path, options, message):
        with pytest.raises(ConfigError, match=message):
            run(OpenEnvServer(f"{openenv}/{path}", **options).describe())


@pytest.mark.slow
class TestMcp:
    def test_each_episode_has_its_own_session(self, mcp):
        async def one(server, amount):
            async with episode(server) as session:
                return [(await session.call("add", {"amount": amount}))[0] for _ in range(2)]

        async def all_of_them():
            server = McpServer(url=mcp, max_sessions=2)
            return await asyncio.gather(*(one(server, amount) for amount in (1, 2, 3)))

        assert run(all_of_them()) == [["1", "2"], ["2", "4"], ["3", "6"]]

    def test_is_error_is_the_models(self, mcp):
        server = McpServer(url=mcp, headers={"X-Team": SECRET})
        _, (unknown, invalid, header) = play(server, ("look_up", {"key": "z"}), ("add", {}), ("who", {}))
        assert [(text.startswith("Error: "), is_error) for text, is_error in (unknown, invalid)] == [(True, True)] * 2
        assert header == (SECRET, False)
        assert names(run(McpServer(url=mcp).describe())) == ["add", "look_up", "who"]

    def test_a_command_gets_only_its_variables_and_ends_with_the_episode(self, monkeypatch):
        monkeypatch.setenv("NOT_PASSED", "leaked")
        _, [(text, _)] = play(McpServer(command("stdio"), env={"TEAM": "blue"}), ("who", {}))
        team, other, process, image = text.split()
        assert (team, other, image) == ("blue", "None", "[image]")
        assert not psutil.pid_exists(int(process))

    def test_a_process_that_dies_in_a_call_is_a_fault(self):
        with pytest.raises(EnvironmentFault) as caught:
            play(McpServer(command("stdio", fatal_call=1)), ("add", {"amount": 1}))
        assert caught.value.retry

    def test_a_server_that_dies_while_it_streams_an_answer_is_noticed(self):
        with running("mcp", fatal_call=1) as url, pytest.raises(EnvironmentFault, match="cannot reach") as caught:
            play(McpServer(url=f"{url}/mcp"), ("add", {"amount": 1}))
        assert caught.value.retry

    @pytest.mark.parametrize(
        ("words", "message"),
        [([sys.executable, "-c", "import absent"], "No module named 'absent'"), (["./absent"], "No such file")],
    )
    def test_a_command_that_cannot_start_says_why(self, words, message):
        with pytest.raises(EnvironmentFault, match=message):
            run(McpServer(words).describe())


@pytest.mark.slow
def test_no_redirect_and_no_proxy_leads_to_another_address(openenv, monkeypatch):
    async def open_session(url):
        async with OpenEnvServer(url).queue.session(5, 5):
            pass

    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        for name in ("http_proxy", "https_proxy", "all_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{port}")
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        url = f"{openenv}/moved/{port}"
        for attempt in (OpenEnvServer(url).describe(), open_session(url), McpServer(url=f"{url}/mcp").describe()):
            with pytest.raises(EnvironmentFault, match=r"307|Redirect"):
                run(attempt)
        other.setblocking(False)
        with pytest.raises(BlockingIOError):
            other.accept()


@pytest.mark.slow
def test_episodes_take_turns_at_one_session_however_they_end(openenv):
    table = Table(environment={"type": "openenv", "url": f"{openenv}/words"}, rewards=(), max_new_tokens=80)
    scripts = [["abc", "de"], ["a", "x y " * 100], ["raise"], ["abcd", "abcd"]]
    rollouts = table.play([[assistant(word) for word in script] for script in scripts], rows=[{}, {}])
    assert rollouts.scores.total.tolist() == pytest.approx([0.5, 0.1, float("nan"), 0.8] * 2, nan_ok=True)
    assert [episode.is_truncated for episode in rollouts.episodes] == [False, True, False, False] * 2
    openings = [episode.prompt[-1]["content"] for episode in rollouts.episodes]
    assert [len(set(part)) for part in (openings[:4], openings[4:], openings)] == [1, 1, 2]


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"type": "mcp"}, "either the 'command'"),
        ({"type": "mcp", "command": "serve", "url": "http://127.0.0.1"}, "either the 'command'"),
        ({"type": "mcp", "command": "serve", "headers": {"X-Team": "blue"}}, "'headers' with 'url'"),
        ({"type": "mcp", "command": "serve"}, "train.rewards"),
        ({"type": "openenv", "url": "acme/a-space"}, "train.rollout.environment.url"),
    ],
)
def test_a_section_that_cannot_work_is_refused(environment, message):
    with pytest.raises(ConfigError, match=message):
        Table(environment=environment, rewards=())


@pytest.mark.slow
def test_a_server_that_is_not_there_is_reported_before_weights_load(make, no_weights):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        environment = {"type": "openenv", "url": f"http://127.0.0.1:{closed.getsockname()[1]}"}
        with pytest.raises(UserError, match="cannot reach the OpenEnv server"):
            make("grpo", online.prompts(2), {"train.rollout.environment": environment}).train()


def taught(dialogues, tools=None):
    """Return a tiny model that has learnt the form of these dialogues. Only a reward says which is the best."""
    tokenizer = tiny.tokenizer(SHORT_TEMPLATE)
    tokenizer.add_tokens(["<tool_call>", '{"name": "look_up", "arguments": {"key": "', "</tool_call>", "assistant"])
    folder = tiny.save("start", tokens=tokenizer, hidden_size=64, vocab_size=len(tokenizer))
    model = oracle.load(folder)
    rows = [torch.tensor([tokenizer.apply_chat_template(one, tools=tools, return_dict=False)]) for one in dialogues]
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for step in range(60):
        optimizer.param_groups[0]["lr"] = 1e-2 * (1 - step / 60)
        sum(model(row, labels=row).loss for row in rows).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["openenv", "mcp"])
def test_a_server_trains_and_its_death_changes_nothing(kind, make, request, monkeypatch):
    monkeypatch.setattr(playing, "RETRY_SECONDS", (0.01,))
    options = {"train.max_iters": 4, "train.optimizer.lr": 1e-3, "train.logging.tensorboard": False}
    options["train.export"] = False
    if kind == "openenv":
        path = "/words"
        environment = {"type": kind}
        rows = [{"prompt": "Go", "seed": 1}]
        turns = [[user("Go\n\nnone 1"), assistant(word), user("turn 1"), assistant(word)] for word in ("abcde", "1")]
        options["model.name_or_path"] = taught(turns)
    else:
        path = "/mcp"
        environment = {"type": kind, "tools": ["look_up"]}
        rows = [{"prompt": "Go", "solution": "y"}]
        tools = run(McpServer(url=request.getfixturevalue(kind), tools=["look_up"]).describe())
        turns = [
            [user("Go"), call("look_up", key=key), {"role": "tool", "content": value}, assistant(value)]
            for key, value in ("ax", "by")
        ]
        options |= {"model.name_or_path": taught(turns, tools), "train.rewards": "exact-match"}

    def trainer(url, work_dir):
        section = environment | {"url": url.removesuffix(path) + path, "headers": {"X-Team": SECRET}}
        rollout = {"environment": section, "num_generations": 8, "max_new_tokens": 60}
        return make("grpo", rows, options | {"train.rollout": rollout, "train.work_dir": work_dir})

    (whole := trainer(request.getfixturevalue(kind), "whole")).train()
    rewards = logged(whole, "reward")
    assert rewards[-1] > rewards[0] + 0.2

    in_second_step = 20 if kind == "openenv" else 12
    with running(kind, fatal_call=in_second_step) as url, pytest.raises(StepNotTaken, match="cannot reach"):
        trainer(url, "killed").train()
    before = read_log("killed")
    assert 0 < len(before) < 4
    (resumed := trainer(request.getfixturevalue(kind), "killed")).train()
    assert read_log("killed")[: len(before)] == before  # With their timings, so no step was taken again.
    assert logged(resumed, "reward") == rewards
    torch.testing.assert_close(weights(resumed.model), weights(whole.model), rtol=0, atol=0)
    assert [file for file in Path("killed").rglob("*") if file.is_file() and SECRET.encode() in file.read_bytes()] == []
