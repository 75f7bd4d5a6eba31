"""A chat and a tokenizer that the tests of chats share."""

from language import make_tokenizer

PLAIN = "{% for m in messages if m.role != 'system' %}{{ m.content }}<|im_end|>{% endfor %}"
TOKENIZER = make_tokenizer()


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


SYSTEM, QUESTION, ANSWER = "Be brief.", 'Say "é\u2028🙂"\n\nnow', "é\u2028🙂"
CHAT = [turn("system", SYSTEM), turn("user", QUESTION), turn("assistant", ANSWER)]


def rendered(chat, tokenizer=TOKENIZER, **options):
    return tokenizer.apply_chat_template(chat, return_dict=False, **options)
