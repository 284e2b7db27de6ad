"""How each program is pointed at the gateway, and kept from every other host."""

import json
import os
import shutil
import subprocess
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

INSTALLED = Path(__file__).parents[2] / "build/agents"
SCRIPTS = Path(__file__).with_name("scripts")
BIN = INSTALLED / "node_modules/.bin"
KEY = "open-sesame"
FILE = "note.txt"
CONTEXT = 131072  # tokens
TIMEOUT_SECONDS = 120


@dataclass
class Program:
    command: list  # without the prompt, which comes last
    tool: str = "read_file"  # the program's tool that reads a file
    environment: dict = field(default_factory=dict)
    files: dict = field(default_factory=dict)  # their paths under HOME, and their texts

    def run(self, prompt, note):
        """Runs in an empty home, with nothing inherited, beside a file that holds `note`."""
        with TemporaryDirectory() as scratch:
            home = Path(scratch)
            for name, text in {**self.files, f"work/{FILE}": note}.items():
                (home / name).parent.mkdir(parents=True, exist_ok=True)
                (home / name).write_text(text)
            path = os.pathsep.join([str(Path(shutil.which("node")).parent), os.defpath])
            basics = {"HOME": scratch, "TMPDIR": scratch, "PATH": path, "API_KEY": KEY}
            return subprocess.run(
                [*self.command, prompt],
                cwd=home / "work",
                env=basics | self.environment,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=TIMEOUT_SECONDS,
            )


def codex(url, model):
    config = f"""
        model = "{model}"
        model_provider = "local"
        model_context_window = {CONTEXT}
        check_for_update_on_startup = false
        analytics.enabled = false
        feedback.enabled = false
        otel.metrics_exporter = "none"
        features.plugins = false
        features.apps = false

        [model_providers.local]
        name = "triton-lm"
        base_url = "{url}/v1"
        env_key = "API_KEY"
        request_max_retries = 0
        stream_max_retries = 0
    """
    command = [BIN / "codex", "exec", "--skip-git-repo-check"]
    return Program(command, "exec_command", files={".codex/config.toml": config})


def claude_code(url, model):
    environment = {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_API_KEY": KEY,
        "ANTHROPIC_MODEL": model,
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(CONTEXT),
        "CLAUDE_CODE_MAX_RETRIES": "0",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL": "1",
        "DISABLE_AUTOUPDATER": "1",
        "DISABLE_ERROR_REPORTING": "1",
        "DISABLE_TELEMETRY": "1",
    }
    return Program([BIN / "claude", "--print"], "Read", environment)


def opencode(url, model):
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{url}/v1", "apiKey": "{env:API_KEY}"},
        "models": {model: {"limit": {"context": CONTEXT, "output": 4096}}},
    }
    config = {
        "model": f"local/{model}",
        "provider": {"local": provider},
        "enabled_providers": ["local"],
        "autoupdate": False,
        "share": "disabled",
    }
    environment = {
        "OPENCODE_DISABLE_AUTOUPDATE": "1",
        "OPENCODE_DISABLE_DEFAULT_PLUGINS": "1",
        "OPENCODE_DISABLE_LSP_DOWNLOAD": "1",
        "OPENCODE_DISABLE_MODELS_FETCH": "1",
        "npm_config_offline": "true",  # at start it would install its package for plugins
    }
    files = {".config/opencode/opencode.json": json.dumps(config)}
    return Program([BIN / "opencode", "run"], "read", environment, files)


def programs(url, model):
    """Every run of the check, by its name."""
    found = {
        "codex": codex(url, model),
        "claude-code": claude_code(url, model),
        "opencode": opencode(url, model),
    }
    python = INSTALLED / "venv/bin/python"
    every_api = ("chat", "responses", "messages")
    libraries = [
        # Node looks for packages beside the script, so make copies it there.
        ("ai", ["node", INSTALLED / "vercel.mjs"], every_api),
        ("anthropic", [python, SCRIPTS / "anthropic_sdk.py"], ("messages",)),
        ("openai", [python, SCRIPTS / "openai_sdk.py"], ("chat", "responses")),
        ("pydantic-ai", [python, SCRIPTS / "pydantic_agent.py"], every_api),
    ]
    for name, script, apis in libraries:
        for api in apis:
            for mode in ("whole", "streamed"):
                found[f"{name}-{api}-{mode}"] = Program([*script, api, mode, url, model])
    return found
