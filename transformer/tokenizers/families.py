"""The tokenizer of each model family: T5, BART, Marian, mBART, NLLB and M2M100."""

import contextlib
import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import ClassVar

import msgspec

from transformer.errors import TransformerError, first_line, import_extra
from transformer.tokenizers.base import Tokenizer, WithLanguageTags, WithLanguageTokens
from transformer.tokenizers.bpe import BpeTokenizer
from transformer.tokenizers.huggingface import (
    CONTROL_PIECES,
    DEFINITION,
    SETTINGS,
    AddedToken,
    Definition,
    FastTokenizer,
    ImportedTokenizer,
    Listed,
    listed_tokens,
    settings_of,
    with_added_tokens,
    with_definition,
)
from transformer.tokenizers.sentencepiece import (
    FAIRSEQ_CONTROL,
    METASPACE,
    ONE_SPACE,
    SentencePieceTokenizer,
    bpe_model,
    definition_of,
    in_fairseq_order,
    pieces_of,
    read_sentencepiece,
    special_tokens,
    unigram_model,
)

T5_SENTENCEPIECE = "spiece.model"
USUAL_SENTINELS = 100
WORDS = {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, METASPACE]}
LANGUAGE_TAG = re.compile(r"<2([a-z]{2,3}(?:[_-]\w+)?)>")  # MADLAD-400's.

MASK = "<mask>"
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}

FAIRSEQ_SENTENCEPIECE = "sentencepiece.bpe.model"
# Such as deu_Latn and de_DE. A token of this form that a fine-tuner has added is a language too.
LANGUAGE_CODE = re.compile(r"[a-z]{2,3}_(?:[A-Z][a-z]{3}|[A-Z]{2})")
NO_SPACE_AT_END = {"type": "Strip", "strip_left": False, "strip_right": True}
LANGUAGE_TOKEN = re.compile(r"__([a-z]{2,3}(?:[_-][A-Za-z]+)?)__")


# The published models' languages, in the order of their ids, for files that don't give those.


def _listed(codes: str) -> tuple[str, ...]:
    return tuple(codes.split())


NLLB_200 = _listed("""
    ace_Arab ace_Latn acm_Arab acq_Arab aeb_Arab afr_Latn ajp_Arab aka_Latn amh_Ethi apc_Arab arb_Arab ars_Arab ary_Arab
    arz_Arab asm_Beng ast_Latn awa_Deva ayr_Latn azb_Arab azj_Latn bak_Cyrl bam_Latn ban_Latn bel_Cyrl bem_Latn ben_Beng
    bho_Deva bjn_Arab bjn_Latn bod_Tibt bos_Latn bug_Latn bul_Cyrl cat_Latn ceb_Latn ces_Latn cjk_Latn ckb_Arab crh_Latn
    cym_Latn dan_Latn deu_Latn dik_Latn dyu_Latn dzo_Tibt ell_Grek eng_Latn epo_Latn est_Latn eus_Latn ewe_Latn fao_Latn
    pes_Arab fij_Latn fin_Latn fon_Latn fra_Latn fur_Latn fuv_Latn gla_Latn gle_Latn glg_Latn grn_Latn guj_Gujr hat_Latn
    hau_Latn heb_Hebr hin_Deva hne_Deva hrv_Latn hun_Latn hye_Armn ibo_Latn ilo_Latn ind_Latn isl_Latn ita_Latn jav_Latn
    jpn_Jpan kab_Latn kac_Latn kam_Latn kan_Knda kas_Arab kas_Deva kat_Geor knc_Arab knc_Latn kaz_Cyrl kbp_Latn kea_Latn
    khm_Khmr kik_Latn kin_Latn kir_Cyrl kmb_Latn kon_Latn kor_Hang kmr_Latn lao_Laoo lvs_Latn lij_Latn lim_Latn lin_Latn
    lit_Latn lmo_Latn ltg_Latn ltz_Latn lua_Latn lug_Latn luo_Latn lus_Latn mag_Deva mai_Deva mal_Mlym mar_Deva min_Latn
    mkd_Cyrl plt_Latn mlt_Latn mni_Beng khk_Cyrl mos_Latn mri_Latn zsm_Latn mya_Mymr nld_Latn nno_Latn nob_Latn npi_Deva
    nso_Latn nus_Latn nya_Latn oci_Latn gaz_Latn ory_Orya pag_Latn pan_Guru pap_Latn pol_Latn por_Latn prs_Arab pbt_Arab
    quy_Latn ron_Latn run_Latn rus_Cyrl sag_Latn san_Deva sat_Beng scn_Latn shn_Mymr sin_Sinh slk_Latn slv_Latn smo_Latn
    sna_Latn snd_Arab som_Latn sot_Latn spa_Latn als_Latn srd_Latn srp_Cyrl ssw_Latn sun_Latn swe_Latn swh_Latn szl_Latn
    tam_Taml tat_Cyrl tel_Telu tgk_Cyrl tgl_Latn tha_Thai tir_Ethi taq_Latn taq_Tfng tpi_Latn tsn_Latn tso_Latn tuk_Latn
    tum_Latn tur_Latn twi_Latn tzm_Tfng uig_Arab ukr_Cyrl umb_Latn urd_Arab uzn_Latn vec_Latn vie_Latn war_Latn wol_Latn
    xho_Latn ydd_Hebr yor_Latn yue_Hant zho_Hans zho_Hant zul_Latn
""")
MBART_50 = _listed("""
    ar_AR cs_CZ de_DE en_XX es_XX et_EE fi_FI fr_XX gu_IN hi_IN it_IT ja_XX kk_KZ ko_KR lt_LT lv_LV my_MM ne_NP nl_XX
    ro_RO ru_RU si_LK tr_TR vi_VN zh_CN af_ZA az_AZ bn_IN fa_IR he_IL hr_HR id_ID ka_GE km_KH mk_MK ml_IN mn_MN mr_IN
    pl_PL ps_AF pt_XX sv_SE sw_KE ta_IN te_IN th_TH tl_XX uk_UA ur_PK xh_ZA gl_ES sl_SI
""")
M2M_100 = _listed("""
    af am ar ast az ba be bg bn br bs ca ceb cs cy da de el en es et fa ff fi fr fy ga gd gl gu ha he hi hr ht hu hy id
    ig ilo is it ja jv ka kk km kn ko lb lg ln lo lt lv mg mk ml mn mr ms my ne nl no ns oc or pa pl ps pt ro ru sd si
    sk sl so sq sr ss su sv sw ta th tl tn tr uk ur uz vi wo xh yi yo zh zu
""")
WMT_21 = _listed("en ha is ja cs ru zh de")


# The tokenizer of T5, Flan-T5, mT5 and MADLAD-400.


class T5Tokenizer(FastTokenizer, WithLanguageTags):
    kind = "t5"
    file_choices = ((DEFINITION,), (T5_SENTENCEPIECE,))
    tag_form = "<2{}>"
    typed_tag = re.compile(r"\s*(<2\w[\w-]*>)\s*")

    def __init__(self, files: Mapping[str, bytes]) -> None:
        super().__init__(files)
        tags = (LANGUAGE_TAG.fullmatch(piece.lstrip("▁")) for piece in self._pieces.values() if "<2" in piece)
        self.languages = tuple(dict.fromkeys(tag[1] for tag in tags if tag))

    @classmethod
    def completed(cls, files: Mapping[str, bytes], rows: int | None) -> Mapping[str, bytes]:
        if DEFINITION in files:
            return files
        proto = read_sentencepiece(files[T5_SENTENCEPIECE], T5_SENTENCEPIECE, "UNIGRAM")
        pieces, unknown_id = pieces_of(proto), proto.trainer_spec.unk_id
        count = settings_of(files).get("extra_ids", USUAL_SENTINELS)
        if rows is not None and len(pieces) + count > rows:
            count = 0  # transformers would give them ids that the model has no rows for.
        sentinels = special_tokens((f"<extra_id_{number}>" for number in reversed(range(count))), len(pieces))
        control = [
            AddedToken(token, entry.piece, special=True)
            for token, entry in enumerate(proto.pieces)
            if entry.type in (entry.CONTROL, entry.UNKNOWN) or entry.piece in CONTROL_PIECES
        ]
        model = unigram_model(proto, pieces + [(token.content, 0.0) for token in sentinels], unknown_id)
        return with_definition(files, definition_of(proto, model, control + sentinels, pre_tokenizer=WORDS))

    def encode_source(self, texts: Sequence[str]) -> list[list[int]]:
        return self.encode_target([self._tagged(text) for text in texts])

    def encode_target(self, texts: Sequence[str]) -> list[list[int]]:
        # SentencePiece, which the model was trained with, drops spaces at the ends. Some of these files don't.
        return super().encode_target([text.strip() for text in texts])

    def translates(self, prefix: str) -> bool:
        return bool(self.languages) or "translat" in prefix.lower()

    def split_language_tag(self, text: str) -> tuple[str, str]:
        return super().split_language_tag(text) if self.languages else ("", text)

    def _gathered(self) -> Listed:
        # A token takes the spaces before it, which some of these files would otherwise make a piece of.
        return {number: token | {"lstrip": True} for number, token in super()._gathered().items()}

    def _find_control_tokens(self) -> Collection[int]:
        # MADLAD-400 pads with <s>. One that was added to a T5 later is there to be typed.
        return [token for token in range(3) if self.piece(token) in ("<s>", *CONTROL_PIECES)]


# The tokenizer of BART: byte-level BPE, with `<s>` before each text.


class BartTokenizer(FastTokenizer):
    kind = "bart"
    file_choices = ((DEFINITION,), ("vocab.json", "merges.txt"))
    space_marks = "ĉĊċČčĜĝĞğĠÂłħ"  # The bytes of ASCII's and Latin-1's spaces.

    def __init__(self, files: Mapping[str, bytes]) -> None:
        super().__init__(files)
        self.source_start = self.target_start = (self._control_ids["<s>"],)

    def readable_piece(self, token: int) -> str:
        """The vocabulary spells a space as Ġ, and é as Ã©."""
        return self.piece(token) if token in self._hidden else self._tokenizer.decode([token]) or self.piece(token)

    @classmethod
    def completed(cls, files: Mapping[str, bytes], rows: int | None) -> Mapping[str, bytes]:
        # In transformers this setting, and not the definition, decides.
        adds_space = bool(settings_of(files).get("add_prefix_space"))
        definition = msgspec.json.decode(files[DEFINITION]) if DEFINITION in files else _from_merges(files)
        if definition["model"]["vocab"].get(MASK, -1) == rows:
            return cls.completed(_without_mask(files, definition), rows)
        if DEFINITION in files and definition["pre_tokenizer"].get("add_prefix_space", adds_space) == adds_space:
            return files
        return with_definition(files, definition | {"pre_tokenizer": BYTE_LEVEL | {"add_prefix_space": adds_space}})


def _without_mask(files: Mapping[str, bytes], definition: Definition) -> dict[str, bytes]:
    """For bart-large-cnn and its descendants, whose tables end just before it."""
    token = definition["model"]["vocab"].pop(MASK)
    added = [entry for entry in definition["added_tokens"] if entry["id"] != token]
    kept = {name: contents for name, contents in files.items() if name not in ("vocab.json", "merges.txt")}
    if (settings := settings_of(files)).get("added_tokens_decoder", {}).pop(str(token), None):
        kept[SETTINGS] = msgspec.json.encode(settings)
    return with_definition(kept, {"pre_tokenizer": BYTE_LEVEL} | definition | {"added_tokens": added})


def _from_merges(files: Mapping[str, bytes]) -> Definition:
    ids = msgspec.json.decode(files["vocab.json"], type=dict[str, int])
    lines = files["merges.txt"].decode().splitlines()
    merges = [line.split(" ") for line in lines if line and not line.startswith("#version")]
    special = [name for name in (*FAIRSEQ_CONTROL, MASK) if name in ids]
    added = [asdict(AddedToken(ids[name], name, special=True, lstrip=name == MASK)) for name in special]
    model = {"type": "BPE", "vocab": ids, "merges": merges}
    ends: Definition = {"type": "RobertaProcessing", "cls": ("<s>", ids["<s>"]), "sep": ("</s>", ids["</s>"])}
    ends |= {"trim_offsets": True, "add_prefix_space": False}
    return {"version": "1.0", "added_tokens": added, "post_processor": ends, "decoder": BYTE_LEVEL, "model": model}


# The tokenizer of Marian models: a SentencePiece model for each side, and one table of ids.


class MarianTokenizer(SentencePieceTokenizer, WithLanguageTags):
    kind = "marian"
    file_choices = (("source.spm", "target.spm", "vocab.json"),)
    tag_form = ">>{}<<"
    typed_tag = re.compile(r"\s*(>>[^<>\s]+<<)\s*")

    def __init__(self, files: Mapping[str, bytes]) -> None:
        super().__init__(files)
        processor = import_extra("sentencepiece", "sentencepiece", "A Marian model").SentencePieceProcessor
        self._source, self._target = (processor(model_proto=files[name]) for name in ("source.spm", "target.spm"))
        self._use_table(json.loads(files["vocab.json"]), CONTROL_PIECES)
        self.languages = tuple(piece[2:-2] for piece in self._text_ids if self.typed_tag.fullmatch(piece))

    def encode_source(self, texts: Sequence[str]) -> list[list[int]]:
        parts = (self.split_language_tag(self._tagged(text)) for text in texts)
        return [self._encode(self._source, rest, tag.split()) for tag, rest in parts]

    def encode_target(self, texts: Sequence[str]) -> list[list[int]]:
        return [self._encode(self._target, text) for text in texts]


# What the tokenizers of NLLB and mBART share: a definition whose language tokens follow the pieces.


class FairseqTokenizer(FastTokenizer, WithLanguageTokens):
    file_choices = ((DEFINITION,), (FAIRSEQ_SENTENCEPIECE,))
    published: ClassVar[tuple[str, ...]]

    def __init__(self, files: Mapping[str, bytes]) -> None:
        super().__init__(files)
        by_id = sorted(self._control_ids.items(), key=lambda each: each[1])
        self.language_ids = {piece: token for piece, token in by_id if LANGUAGE_CODE.fullmatch(piece)}
        self.languages = tuple(self.language_ids)
        if not self.languages:
            raise ValueError("it has no language tokens.")

    def _find_control_tokens(self) -> Collection[int]:
        added = (token.content for token in self.added if LANGUAGE_CODE.fullmatch(token.content))
        control = {*FAIRSEQ_CONTROL, *self.published, *added}
        return [token for token, piece in self._pieces.items() if piece in control]


def tokens_around(files: Mapping[str, bytes], pieces: int, languages: Sequence[str]) -> list[AddedToken]:
    """Those before and after so many pieces. Where the files give no ids, the published models' hold."""
    listed = [token for token in listed_tokens(files) if token.id >= pieces]
    if any(token.content in languages for token in listed):
        later = [replace(token, special=True) if token.content in languages else token for token in listed]
    else:
        later = special_tokens([*languages, "<mask>"], pieces)
    return special_tokens(FAIRSEQ_CONTROL) + later


# The tokenizer of mBART-50.

FIRST_LANGUAGES = frozenset(MBART_50[:25])  # Of the older mBART-25.


class MbartTokenizer(FairseqTokenizer):
    kind = "mbart"
    published = MBART_50

    def __init__(self, files: Mapping[str, bytes]) -> None:
        super().__init__(files)
        named = str(settings_of(files).get("tokenizer_class")).removesuffix("Fast")
        if named == "MBartTokenizer" or (named != "MBart50Tokenizer" and set(self.languages) == FIRST_LANGUAGES):
            raise _older_mbart()

    @classmethod
    def completed(cls, files: Mapping[str, bytes], rows: int | None) -> Mapping[str, bytes]:
        if DEFINITION in files:
            return files
        proto = read_sentencepiece(files[FAIRSEQ_SENTENCEPIECE], FAIRSEQ_SENTENCEPIECE, "UNIGRAM")
        pieces = in_fairseq_order(proto)
        if rows == len(pieces) + len(FIRST_LANGUAGES) + 1:
            raise _older_mbart()
        added = tokens_around(files, len(pieces), MBART_50)
        # transformers looks for the languages among the pieces.
        for token in added:
            if token.id == len(pieces):
                pieces.append((token.content, 0.0))
        model = unigram_model(proto, pieces, FAIRSEQ_CONTROL.index("<unk>"))
        return with_definition(files, definition_of(proto, model, added, [NO_SPACE_AT_END, ONE_SPACE]))


def _older_mbart() -> TransformerError:
    return TransformerError(
        "mBART-25's tokenizer (MBartTokenizer) isn't supported: it puts the language after the text. mBART-50's is."
    )


# The tokenizer of NLLB-200.


class NllbTokenizer(FairseqTokenizer):
    kind = "nllb"
    published = NLLB_200

    @classmethod
    def completed(cls, files: Mapping[str, bytes], rows: int | None) -> Mapping[str, bytes]:
        if settings_of(files).get("legacy_behaviour"):
            raise TransformerError(
                "The tokenizer's setting legacy_behaviour = true isn't supported: it puts the language after the text. "
                "NLLB-200 was trained without it, so unless this model was fine-tuned with it, set it to false."
            )
        if DEFINITION in files:
            return files
        proto = read_sentencepiece(files[FAIRSEQ_SENTENCEPIECE], FAIRSEQ_SENTENCEPIECE, "BPE")
        pieces = in_fairseq_order(proto)
        added = tokens_around(files, len(pieces), NLLB_200)
        return with_definition(files, definition_of(proto, bpe_model(proto, pieces), added, [ONE_SPACE]))


# The tokenizer of M2M100: one SentencePiece model, and a table of ids that the languages follow.

LANGUAGE_SETS = {"m2m100": M2M_100, "wmt21": WMT_21}


class M2m100Tokenizer(SentencePieceTokenizer, WithLanguageTokens):
    kind = "m2m100"
    file_choices = ((FAIRSEQ_SENTENCEPIECE, "vocab.json"),)

    def __init__(self, files: Mapping[str, bytes]) -> None:
        super().__init__(files)
        processor = import_extra("sentencepiece", "sentencepiece", "An M2M100 model").SentencePieceProcessor
        self._target = processor(model_proto=files[FAIRSEQ_SENTENCEPIECE])
        ids: dict[str, int] = json.loads(files["vocab.json"])
        if (named := settings_of(files).get("language_codes", "m2m100")) not in LANGUAGE_SETS:
            raise TransformerError(f"The tokenizer's setting language_codes = {named!r} isn't supported.")
        # In transformers these ids follow from the table's length, whatever the lists of added tokens say.
        published = {code: token for token, code in enumerate(LANGUAGE_SETS[named], len(ids))}
        added = {found[1]: token.id for token in self.added if (found := LANGUAGE_TOKEN.fullmatch(token.content))}
        self.language_ids = published | {code: token for code, token in added.items() if code not in published}
        self.languages = tuple(self.language_ids)
        tokens = {f"__{code}__": token for code, token in self.language_ids.items()}
        self._use_table(ids | tokens, {*FAIRSEQ_CONTROL, *tokens})
        if settings_of(files).get("split_special_tokens"):
            self._added_pattern = None  # SentencePiece then cuts all the text, and added tokens only give ids.

    def encode_source(self, texts: Sequence[str]) -> list[list[int]]:
        return [[*self.source_start, *self._encode(self._target, text)] for text in texts]

    def encode_target(self, texts: Sequence[str]) -> list[list[int]]:
        return [[*self.target_start, *self._encode(self._target, text)] for text in texts]


# The tokenizer classes, by the kind that a model's folder names.

IMPORTED: dict[str, type[ImportedTokenizer]] = {
    each.kind: each
    for each in (T5Tokenizer, MarianTokenizer, BartTokenizer, NllbTokenizer, M2m100Tokenizer, MbartTokenizer)
}
TOKENIZERS: dict[str, type[Tokenizer]] = {BpeTokenizer.kind: BpeTokenizer, **IMPORTED}


def make_tokenizer(kind: str, files: Mapping[str, bytes], model_name: str) -> Tokenizer:
    with _reading(model_name):
        return TOKENIZERS[kind](files)


def import_tokenizer(kind: str, files: Mapping[str, bytes], model_name: str, rows: int | None = None) -> Tokenizer:
    """From the files that transformers wrote, and not those of one of our folders. `rows` is the model's vocab_size."""
    with _reading(model_name):
        return IMPORTED[kind](with_added_tokens(IMPORTED[kind].completed(files, rows)))


@contextlib.contextmanager
def _reading(model_name: str) -> Iterator[None]:
    try:
        yield
    except TransformerError:
        raise
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise TransformerError(f"{model_name}: its tokenizer can't be read: {first_line(error)}") from error
