"""LibreTranslate's API: /translate, /detect and /languages."""

import asyncio
import functools
import html
import re
from typing import Annotated, Any, Literal

import babel
import msgspec
from msgspec import Meta

from transformer.decoding.tasks import ANY_LANGUAGE
from transformer.errors import TransformerError
from transformer.formats.names import prompt_languages
from transformer.serving.app import Fields, Route, parse
from transformer.serving.service import Refusal, Service
from transformer.terminal import excerpt
from transformer.text.languages import model_language_code, parse_language

AUTO = "auto"
DETECTED_CHARACTERS = 2000  # More text would seldom change the answer.
MAX_CODE_CHARACTERS = 32
LIBRE_CODES = {"zt": "zh-Hant", "pb": "pt-BR"}  # LibreTranslate has these, which aren't ISO's.
# Anything that is not text to a browser: comments, scripts and styles with their contents, and tags.
MARKUP = re.compile(
    r"""(<!--.*?(?:-->|\Z)|<(?:script|style)\b.*?(?:</(?:script|style)\s*>|\Z)"""
    r"""|<[/!?]?[A-Za-z](?:"[^"<]*+"|'[^'<]*+'|[^<>])*+>)""",
    re.DOTALL | re.IGNORECASE,
)
ENTITY = re.compile(r"(&#?\w{1,32};)")

Code = Annotated[str, Meta(max_length=MAX_CODE_CHARACTERS)]


class Detect(msgspec.Struct, forbid_unknown_fields=True):
    q: str


class Translate(msgspec.Struct, forbid_unknown_fields=True):
    q: str | list[str]
    source: Code = AUTO
    target: Code = AUTO
    format: Literal["text", "html"] = "text"
    alternatives: Annotated[int, Meta(ge=0)] = 0


class Languages:
    """The directions that the server offers. A prefix or a language on its command line narrows them."""

    def __init__(self, service: Service, options: dict[str, Any]) -> None:
        model, defaults = service.model, service.defaults
        codes = model.tokenizer.languages
        source, target = prompt_languages(vars(defaults))
        source = source or model.tokenizer.source_language
        target = target or model.tokenizer.target_language
        only_source, only_target = (name in options for name in ("source_language", "target_language"))
        # Each source has its targets, and each of those has the options that select it.
        self.pairs: dict[str, dict[str, dict[str, Any]]] = {}
        if codes and not model.tokenizer.split_language_tag(options.get("prefix") or "")[0]:
            targets = {each: {"target_language": each} for each in ([target] if only_target and target else codes)}
            is_fixed = source and (only_source or not model.tokenizer.needs_languages)
            self.pairs = dict.fromkeys([source] if is_fixed and source else codes, targets)
        elif "prefix" not in options and not only_target:
            for pair, prefix in model.generation_config.prefixes.items():
                first, second = pair.split(" to ")
                self.pairs.setdefault(source or AUTO if first == ANY_LANGUAGE else first, {})[second] = {
                    "prefix": prefix
                }
        if target and not any(target in targets for targets in self.pairs.values()):
            self.pairs.setdefault(source or AUTO, {})[target] = {}
        self._defaults = source, target

    def listing(self) -> list[Fields]:
        codes = dict.fromkeys([*self.pairs, *(target for targets in self.pairs.values() for target in targets)])
        short = _short_codes(tuple(codes))
        return [
            {"code": short[code], "name": _name_of(code), "targets": [short[each] for each in self.pairs.get(code, ())]}
            for code in codes
        ]

    def options(self, source: str, target: str) -> dict[str, Any]:
        """The options for a request's languages. `auto` leaves a language to the server's own settings."""
        if not self.pairs and target == AUTO:
            return {}
        if not self.pairs:
            raise Refusal(
                400, "The model's languages are unknown. Start it with --source-language and --target-language."
            )
        source = AUTO if AUTO in self.pairs else _find(source, tuple(self.pairs), "source")
        targets = self.pairs[source]
        if target == AUTO and not (target := self._defaults[1] or ""):
            raise Refusal(400, "The parameter target is missing.")
        return targets[_find(target, tuple(targets), "target")] | (
            {} if source == AUTO else {"source_language": source}
        )

    def any_options(self) -> dict[str, Any]:
        return next((self.options(source, next(iter(targets))) for source, targets in self.pairs.items()), {})

    def detect(self, text: str) -> tuple[str, Fields]:
        """The likeliest of the model's source languages, and the answer for the client."""
        sources = {each.language: code for code in reversed(self.pairs) if (each := parse_language(code))}
        ranked = _identifier().rank(text[:DETECTED_CHARACTERS])
        known = [(language, chance) for language, chance in ranked if language in sources or not sources]
        language, chance = known[0] if known else (next(iter(sources)), 0.0)
        return sources.get(language, AUTO), {"confidence": round(100 * float(chance), 1), "language": language}


def routes(service: Service, languages: Languages) -> list[Route]:
    listing = languages.listing()
    _identifier()

    async def list_languages(_: Fields) -> list[Fields]:
        return listing

    async def detect(fields: Fields) -> list[Fields]:
        ranked = await asyncio.to_thread(_identifier().rank, parse(fields, Detect).q[:DETECTED_CHARACTERS])
        return [{"confidence": round(100 * float(chance), 1), "language": language} for language, chance in ranked[:1]]

    async def translate(fields: Fields) -> Fields:
        request = parse(fields, Translate)
        texts = [request.q] if isinstance(request.q, str) else request.q
        is_html, source, detected = request.format == "html", request.source, None
        if source == AUTO:
            sample = " ".join(texts)[: 10 * DETECTED_CHARACTERS]
            source, detected = await asyncio.to_thread(languages.detect, MARKUP.sub(" ", sample) if is_html else sample)
        overrides = languages.options(source, request.target)
        if request.alternatives >= service.n_best_beam:
            raise Refusal(400, f"alternatives can be at most {service.n_best_beam - 1}.")
        overrides |= service.n_best(request.alternatives + 1) if request.alternatives else {}
        service.check_size(texts)
        pages = [Page(text) for text in texts] if is_html else []
        overrides |= {"protect": True} if is_html else {}
        found = await service.translate([page.text for page in pages] or texts, overrides)
        finishes: list[Any] = [page.finish for page in pages] or [str] * len(texts)
        answer: dict[str, list[Any]] = {
            "translatedText": [finish(each.text) for finish, each in zip(finishes, found, strict=True)]
        }
        if request.alternatives:
            others = [dict.fromkeys(other.text for other in each.n_best if other.text != each.text) for each in found]
            answer["alternatives"] = [list(map(finish, each)) for finish, each in zip(finishes, others, strict=True)]
        if any(each.flags for each in found):  # LibreTranslate has no such field, and its clients ignore it.
            answer["flags"] = [each.flags for each in found]
        if detected:
            answer["detectedLanguage"] = [detected] * len(texts)
        return {name: values[0] for name, values in answer.items()} if isinstance(request.q, str) else answer

    return [
        Route("/translate", ("POST",), translate),
        Route("/detect", ("POST",), detect),
        Route("/languages", ("GET", "POST"), list_languages, needs_key=False),
    ]


class Page:
    """HTML, whose markup the pipeline keeps. Whatever else the model writes is escaped, so that it stays text."""

    def __init__(self, source: str) -> None:
        parts = MARKUP.split(source)
        # A short tag stands for each comment, script and tag of several lines, which the pipeline might take for text.
        self._markup = {
            f'<{"wbr" if part.startswith("<!--") else "hr"} data-kept="{index}">' if _is_opaque(part) else part: part
            for index, part in enumerate(parts[1::2])
        }
        shown = {part: name for name, part in self._markup.items()}
        self.text = "".join(shown[part] if index % 2 else _readable(part) for index, part in enumerate(parts))

    def finish(self, translation: str) -> str:
        parts = MARKUP.split(translation)
        return "".join(self._markup.get(part) or _escaped(part) for part in parts)


def _is_opaque(markup: str) -> bool:
    return markup.lower().startswith(("<!--", "<script", "<style"))


def _readable(text: str) -> str:
    """The model should read &eacute; as a letter. An entity for markup or for a special space stays one."""

    def unescape(entity: re.Match[str]) -> str:
        character = html.unescape(entity[0])
        return character if character.isprintable() and character not in "<>& " else entity[0]

    return ENTITY.sub(unescape, text)


def _escaped(text: str) -> str:
    return "".join(
        part if index % 2 else html.escape(part, quote=False) for index, part in enumerate(ENTITY.split(text))
    )


def _find(code: str, codes: tuple[str, ...], parameter: str) -> str:
    try:
        return model_language_code(code if code in codes else LIBRE_CODES.get(code, code), codes, parameter)
    except (TransformerError, ValueError):
        raise Refusal(400, f"{excerpt(code)} is not supported as the {parameter}. See /languages.") from None


def _short_codes(codes: tuple[str, ...]) -> dict[str, str]:
    """Clients know de, and not deu_Latn. A model's own code stays where the short one would mean another."""

    def short(code: str) -> str:
        language = parse_language(code)
        for each in (language.language, f"{language.language}-{language.script}") if language else ():
            try:
                if model_language_code(each, codes, "") == code:
                    return each
            except TransformerError:
                continue
        return code

    return {code: short(code) for code in codes}


def _name_of(code: str) -> str:
    language = parse_language(code)
    return babel.Locale("en").languages.get(language.language, code) if language and code != AUTO else code


@functools.cache
def _identifier() -> Any:
    from py3langid import langid

    return langid.LanguageIdentifier.from_model_file(langid.MODEL_FILE, norm_probs=True)
