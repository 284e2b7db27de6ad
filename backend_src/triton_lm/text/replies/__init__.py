"""The markup of a chat's reply: its reasoning, its answer and its tool calls."""
