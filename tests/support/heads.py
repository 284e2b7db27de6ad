"""Tiny draft heads in their published layouts, with a plain forward for each."""

import functools
import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional
from transformers.modeling_layers import MtpModel
from transformers.models.llama import modeling_llama as llama

from tests.support.reference import Reference
from tests.support.tiny import VOCAB, randomized, tiny_config
from triton_lm.executor.runners.sparse.runner import is_sparse

PROMPTS = [
    tuple(range(start, start + 20)) for start in (30, 200)
]  # whose answers a head can be taught
ANSWER = 40


@functools.cache
def answers(checkpoint):
    ids = torch.tensor(PROMPTS)
    options = {"max_new_tokens": ANSWER, "do_sample": False, "eos_token_id": None}
    return Reference(checkpoint).model.generate(ids, **options)[:, -ANSWER:].tolist()


class Head(nn.Module):
    def __init__(self, checkpoint):
        super().__init__()
        self.checkpoint, self.reference = Path(checkpoint), Reference(checkpoint)
        self.reference.model.requires_grad_(False)
        torch.manual_seed(1)

    def states(self, ids):
        with torch.no_grad():
            return self.reference.model(ids, output_hidden_states=True).hidden_states

    @torch.no_grad()
    def log_probs(self, tokens, drafts):
        """For the draft that follows these."""
        ids = torch.tensor([tokens + drafts])
        hidden = self.read(ids[:, : len(tokens) - 1])
        for end in range(len(tokens), ids.shape[1] + 1):
            logits, own = self(ids[:, 1:end], hidden)
            hidden = torch.cat([hidden, own[:, -1:]], 1)
        return logits[0, -1].log_softmax(-1)

    def train_on_answers(self):
        ids = torch.cat([torch.tensor(PROMPTS), torch.tensor(answers(self.checkpoint))], 1)
        hidden = self.read(ids[:, :-2])
        weights = [weight for weight in self.parameters() if weight.requires_grad]
        optimizer = torch.optim.Adam(weights, 0.01)
        for _ in range(40):
            logits, _ = self(ids[:, 1:-1], hidden)
            optimizer.zero_grad()
            functional.cross_entropy(logits[:, -ANSWER:].mT, ids[:, -ANSWER:]).backward()
            optimizer.step()
        return self


class Mtp(Head):
    """transformers' own, which it can build for Qwen too if the config names the layer."""

    def __init__(self, checkpoint):
        super().__init__(checkpoint)
        config = self.reference.model.config
        config.num_mtp_layers, config.mtp_layer_types = 1, ["full_attention"]
        if is_sparse(config):
            config.mtp_layer_types, config.mtp_mlp_layer_types = ["indexed_attention"], ["sparse"]
        self.stock = MtpModel(self.reference.model, 1).eval()
        randomized(self.stock.layers)
        if config.model_type == "glm_moe_dsa":  # its layer also returns the chosen tokens
            self.stock.layers[0].mtp_block.register_forward_hook(lambda _, __, output: output[0])

    def read(self, ids):
        return self.states(ids)[-1]

    def forward(self, ids, hidden):
        positions = torch.arange(1, ids.shape[1] + 1).expand_as(ids)
        own = self.stock.forward_layer(0, hidden, positions, None, ids)
        return self.stock.shared_head(own), own

    def tensors(self):
        model = self.reference.model
        if model.config.model_type.startswith("qwen"):
            stem, tensors = "mtp.", {}
            parts = "pre_fc_norm_embedding.", "pre_fc_norm_hidden.", "fc.", "norm.", "layers.0."
        else:
            stem = f"model.layers.{model.config.num_hidden_layers}."
            parts = "enorm.", "hnorm.", "eh_proj.", "shared_head.norm.", ""
            tensors = {
                "embed_tokens.weight": model.get_input_embeddings().weight,
                "shared_head.head.weight": model.lm_head.weight,
            }
        names = dict(
            zip(("enorm", "hnorm", "eh_proj", "post_norm", "mtp_block"), parts, strict=True)
        )
        names |= {"e_proj": "fc_embedding.", "h_proj": "fc_hidden."}
        names |= {"hyper_connection_mixer": "hyper_connection_mixer."}
        for key, weight in self.stock.layers[0].state_dict().items():
            part, rest = key.split(".", 1)
            path, _, stack = (names[part] + rest).rpartition(".")
            if weight.ndim < 3:
                tensors[f"{path}.{stack}"] = weight
                continue
            matrices = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else [stack]
            for number, expert in enumerate(weight):
                for name, matrix in zip(matrices, expert.chunk(len(matrices)), strict=True):
                    tensors[f"{path}.{number}.{name}.weight"] = matrix
        return {stem + name: weight.detach().clone() for name, weight in tensors.items()}

    def save(self, name="model.safetensors"):
        file = self.checkpoint / name
        others = load_file(file) if file.exists() else {}
        save_file(others | self.tensors(), file, {"format": "pt"})
        return self


class StreamsMtp(Mtp):
    """Qwen4's reads the streams that enter the last mixer, the model's or its own."""

    def read(self, ids):
        mixer = self.reference.model.model.hyper_connection_mixer
        return _with_input(mixer, lambda: self.states(ids))[1]

    def forward(self, ids, hidden):
        mixer = self.stock.layers[0].hyper_connection_mixer
        (logits, _), streams = _with_input(mixer, lambda: Mtp.forward(self, ids, hidden))
        return logits, streams


def _with_input(module, call):
    inputs = []
    with module.register_forward_pre_hook(lambda _, args: inputs.append(args[0])):
        return call(), inputs[-1]


class Eagle(Head):
    """As the paper has it. By default it reads the layers that EAGLE's trainer does."""

    def __init__(self, checkpoint, layers=None, norm_before_residual=False, embeds=False):
        super().__init__(checkpoint)
        model = self.reference.model
        count = model.config.get_text_config().num_hidden_layers
        self.layers_read = layers or (2, count // 2, count - 3)
        self.norm_before_residual = norm_before_residual
        self.config = tiny_config("llama", num_hidden_layers=1, num_key_value_heads=1)
        self.config._attn_implementation = "sdpa"
        self.rotary = llama.LlamaRotaryEmbedding(self.config)
        self.midlayer = llama.LlamaDecoderLayer(self.config, 0)
        self.midlayer.hidden_norm = llama.LlamaRMSNorm(64)
        for name, size in (("q_proj", 64), ("k_proj", 16), ("v_proj", 16)):
            setattr(self.midlayer.self_attn, name, nn.Linear(128, size, bias=False))
        self.fc = nn.Linear(3 * 64, 64, bias=False)
        self.norm = llama.LlamaRMSNorm(64)
        self.embed_tokens = nn.Embedding(VOCAB, 64) if embeds else None
        known = {token for answer in answers(self.checkpoint) for token in answer}
        self.token_ids = torch.tensor(sorted(known | set(range(0, VOCAB, 2))))
        self.lm_head = nn.Linear(64, len(self.token_ids), bias=False)
        randomized(self)

    def read(self, ids):
        states = self.states(ids)
        return self.fc(torch.cat([states[layer] for layer in self.layers_read], -1)).detach()

    def forward(self, ids, hidden):
        layer = self.midlayer
        table = self.embed_tokens or self.reference.model.get_input_embeddings()
        normed = layer.hidden_norm(hidden)
        both = torch.cat([layer.input_layernorm(table(ids)), normed], -1)
        angles = self.rotary(hidden, torch.arange(ids.shape[1])[None])
        own = layer.self_attn(both, angles)[0] + (normed if self.norm_before_residual else hidden)
        own = own + layer.mlp(layer.post_attention_layernorm(own))
        logits = torch.full((*ids.shape, VOCAB), -torch.inf)
        logits[..., self.token_ids] = self.lm_head(self.norm(own))
        return logits, own

    def save(self, folder, writer="eagle", **changes):
        """As the trainers of EAGLE, of SpecForge or of speculators write it."""
        folder.mkdir()
        tensors = self.state_dict() | {
            "d2t": self.token_ids - torch.arange(len(self.token_ids)),
            "t2d": torch.isin(torch.arange(VOCAB), self.token_ids),
        }
        layer = self.config.to_diff_dict()
        config = layer | {"architectures": ["LlamaForCausalLM"], "max_position_embeddings": 32}
        if writer == "specforge":
            outputs = [number - 1 for number in self.layers_read]
            config["architectures"] = ["LlamaForCausalLMEagle3"]
            config["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": outputs}
        elif writer == "speculators":
            tensors = {key.replace("midlayer", "layers.0"): x for key, x in tensors.items()}
            config = {
                "architectures": ["Eagle3Speculator"],
                "auto_map": {"": "eagle3.Eagle3SpeculatorConfig"},
                "speculators_model_type": "eagle3",
                "transformer_layer_config": layer,
                "target_hidden_size": None,
                "norm_before_residual": self.norm_before_residual,
                "eagle_aux_hidden_state_layer_ids": self.layers_read,
            }
        config |= {"draft_vocab_size": len(self.token_ids), **changes}
        (folder / "config.json").write_text(json.dumps(config))
        if writer == "eagle":
            torch.save(tensors, folder / "pytorch_model.bin")
        else:
            save_file(tensors, folder / "model.safetensors")
        return str(folder)
