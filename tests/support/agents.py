"""A model's folder as agents meet it: tags that are tokens, and a template as strict as Qwen3.5's."""

import json

from tokenizers import Tokenizer

TAG_TOKENS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
# It wants one leading system message and a user's turn, keeps thinking only since the user last spoke, and takes three
# levels of effort.
STRICT_TEMPLATE = r"""
{%- set effort = reasoning_effort | default('xhigh') %}
{%- if effort not in ('low', 'medium', 'xhigh') %}{{ raise_exception('No such effort.') }}{% endif %}
{%- set seen = namespace(user=-1) %}
{%- for m in messages %}
  {%- if m.role == 'system' and not loop.first %}{{ raise_exception('A late system message.') }}{% endif %}
  {%- if m.role == 'user' %}{% set seen.user = loop.index0 %}{% endif %}
{%- endfor %}
{%- if seen.user < 0 %}{{ raise_exception('No user.') }}{% endif %}
{{- '<|im_start|>system\nEffort: ' + effort + '\n' }}
{%- for tool in tools or [] %}{{ tool | tojson + '\n' }}{% endfor %}
{{- (messages[0].content if messages[0].role == 'system' else '') + '<|im_end|>\n' }}
{%- for m in messages %}
  {%- if m.role == 'user' %}{{ '<|im_start|>user\n' + m.content + '<|im_end|>\n' }}
  {%- elif m.role == 'tool' %}{{ '<|im_start|>user\n<tool_response>\n' + m.content + '\n</tool_response><|im_end|>\n' }}
  {%- elif m.role == 'assistant' %}{{ '<|im_start|>assistant\n' }}
    {%- if loop.index0 > seen.user %}{{ '<think>\n' + m.reasoning_content | default('') + '\n</think>\n\n' }}{% endif %}
    {{- m.content }}
    {%- for call in m.tool_calls or [] %}
      {{- ('\n' if not loop.first else '\n\n' if m.content else '') + '<tool_call>\n<function=' + call.function.name }}
      {{- '>\n' }}
      {%- for key, value in call.function.arguments.items() %}
        {{- '<parameter=' + key + '>\n' + value | string + '\n</parameter>\n' }}
      {%- endfor %}
      {{- '</function>\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- '<|im_start|>assistant\n<think>\n' + ('\n</think>\n\n' if enable_thinking is false else '') }}
{%- endif %}""".lstrip()


def make_agentic(folder, template=STRICT_TEMPLATE, *, special=False):
    """Changes a tiny model's folder in place. `special` flags every tag as a special token."""
    path = folder / "tokenizer.json"
    tokenizer = Tokenizer.from_file(str(path))
    tokenizer.add_tokens(TAG_TOKENS)
    saved = json.loads(tokenizer.to_str())
    for added in saved["added_tokens"]:
        added["special"] |= special
    path.write_text(json.dumps(saved))
    (folder / "chat_template.jinja").write_text(template)
    return folder


def templates(request):
    """For a fixture with the parameters "strict" and "Qwen3.5"."""
    if request.param == "strict":
        return STRICT_TEMPLATE
    return (request.getfixturevalue("real_configs") / "Qwen3.5-35B-A3B" / "chat_template.jinja").read_text("utf-8")
