"""Small chat templates that behave as some well-known ones do, in the ways that matter for encoding."""

from tests.support.models import make_tiny_tokenizer

# The last answer gets a reasoning block, empty if need be. Earlier answers lose theirs.
QWEN3 = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role != 'assistant' %}{{ m.content }}{% else %}"
    "{% set parts = m.content.split('</think>') %}"
    "{% if loop.last %}<think>\n{{ parts[:-1] | join | replace('<think>', '') | trim }}\n</think>\n\n"
    "{% endif %}{{ parts[-1] | trim }}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)
# The prompt opens the reasoning, every answer loses its own, and only the last system message is kept.
R1 = (
    "{{ bos_token }}"
    "{{ messages | selectattr('role', 'eq', 'system') | map(attribute='content') | list | last }}"
    "{% for m in messages %}{% if m.role == 'user' %}<|User|>{{ m.content }}"
    "{% elif m.role == 'assistant' %}<|Assistant|>{{ m.content.split('</think>')[-1] }}{{ eos_token }}"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}<|Assistant|><think>\n{% endif %}"
)
# The prompt stops short of the line break before the answer, and an empty block is made up.
GLM = (
    "{% for m in messages %}<|{{ m.role }}|>{{ '\n' }}"
    "{% if m.role == 'assistant' %}<think></think>\n{% endif %}"
    "{{ m.content.split('</think>')[-1] }}{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
# The model names its channel itself, and the template refuses channels inside a message.
GPT_OSS = (
    "<|start|>system<|message|>Be brief.<|end|>{% for m in messages %}"
    "{% if '<|channel|>' in m.content %}{{ raise_exception('channels go in their own field') }}{% endif %}"
    "{% if m.role == 'assistant' %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}"
    "{{ '<|return|>' if loop.last else '<|end|>' }}"
    "{% else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
# The system text is written only into a user's turn that comes last. Nothing opens the answer.
NEMO = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST]"
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}\n\n{% endif %}"
    "{{ m.content }}[/INST]{% elif m.role == 'assistant' %}{{ m.content }}{{ eos_token }}"
    "{% endif %}{% endfor %}"
)
# As Llama 2's and early Mistral's: a space leads into the answer.
SPACED = NEMO.replace("'assistant' %}{{", "'assistant' %}{{ ' ' }}{{")
# There is no system role, the assistant has another name, and messages are trimmed.
GEMMA = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'system' %}{{ raise_exception('no system role') }}{% endif %}"
    "<start_of_turn>{{ m.role | replace('assistant', 'model') }}\n{{ m.content | trim }}<end_of_turn>\n"
    "{% endfor %}{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)
# A system turn is always written, messages are trimmed, and a tool's is quoted.
LLAMA3 = (
    "{{ bos_token }}<|head|>system<|body|>\n\nDate: today\n\n"
    "{{ messages[0].content | trim if messages[0].role == 'system' }}<|eot|>"
    "{% for m in messages if m.role != 'system' %}<|head|>{{ m.role }}<|body|>\n\n"
    "{{ m.content | tojson if m.role == 'tool' else m.content | trim }}<|eot|>{% endfor %}"
    "{% if add_generation_prompt %}<|head|>assistant<|body|>\n\n{% endif %}"
)
# As LLaVA-NeXT's: content is a list of parts, and a string renders as nothing. Its turns are marked by words.
PARTS = (
    "{% for m in messages %}{{ m.role | upper }}: {% for part in m.content if part.type == 'text' %}"
    "{{ part.text }} {% endfor %}{% endfor %}{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)
TEMPLATES = {
    "qwen3": QWEN3,
    "r1": R1,
    "glm": GLM,
    "gpt-oss": GPT_OSS,
    "nemo": NEMO,
    "spaced": SPACED,
    "gemma": GEMMA,
    "llama3": LLAMA3,
    "parts": PARTS,
}


def make_chat_tokenizer(template):
    """It adds a BOS if the template writes one."""
    tokenizer = make_tiny_tokenizer(bos="bos_token" in template)
    tokenizer.chat_template = template
    return tokenizer


def make_conversation(**contents):
    return [{"role": role.rstrip("_"), "content": content} for role, content in contents.items()]
