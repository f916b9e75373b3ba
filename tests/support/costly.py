"""Short grammars and templates that would take minutes or gigabytes."""


def doubling(levels, name="A", sign=":"):
    rules = (f"{name}{n}{sign} {name}{n + 1} {name}{n + 1}\n" for n in range(levels))
    return f'{"".join(rules)}{name}{levels}{sign} "a"'


DOUBLING = f"start: A0\n{doubling(40)}"
AMBIGUOUS = "start: s\ns: s s | s s s | /[a-z ]/"  # compiles at once; each mask is slower
LOOPS = "{% for i in range(100000) %}{% for j in range(100000) %}{% endfor %}{% endfor %}"
