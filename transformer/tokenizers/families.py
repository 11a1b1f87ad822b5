"""The tokenizer of each model family: T5, BART, Marian, mBART, NLLB and M2M100."""

import contextlib
import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import ClassVar

import msgspec
from tokenizers import decoders

from transformer.errors import TransformerError, first_line, import_extra
from transformer.tokenizers.base import (
    DEFAULT_SENTINELS,
    Tokenizer,
    WithLanguageTags,
    WithLanguageTokens,
    sentinel_name,
)
from transformer.tokenizers.bpe import BpeTokenizer
from transformer.tokenizers.huggingface import (
    CONTROL_TOKENS,
    TOKENIZER_CONFIG_FILE,
    TOKENIZER_FILE,
    AddedToken,
    AddedTokensById,
    Definition,
    FastTokenizer,
    ImportedTokenizer,
    read_added_tokens,
    read_start_ids,
    read_tokenizer_config,
    with_added_tokens,
    with_definition,
)
from transformer.tokenizers.plain_vocabularies import ByteTokenizer, WordPieceTokenizer
from transformer.tokenizers.sentencepiece import (
    COLLAPSE_SPACES,
    FAIRSEQ_CONTROL_TOKENS,
    METASPACE,
    SentencePieceTokenizer,
    bpe_model,
    build_definition,
    fairseq_pieces,
    read_sentencepiece,
    scored_pieces,
    special_tokens,
    unigram_model,
)

T5_SENTENCEPIECE_FILE = "spiece.model"
FAIRSEQ_SENTENCEPIECE_FILE = "sentencepiece.bpe.model"
# An import writes this file, so a run that was stored without it keeps the ids that it was trained on.
START_IDS_FILE = "start_ids.json"
MASK = "<mask>"

# These are components of `tokenizer.json`.
T5_PRE_TOKENIZER = {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, METASPACE]}
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
STRIP_RIGHT = {"type": "Strip", "strip_left": False, "strip_right": True}

# This matches deu_Latn and de_DE. A token of this form that was added in fine-tuning is a language too.
LANGUAGE_CODE = re.compile(r"[a-z]{2,3}_(?:[A-Z][a-z]{3}|[A-Z]{2})")
MADLAD_LANGUAGE_TAG = re.compile(r"<2([a-z]{2,3}(?:[_-]\w+)?)>")
M2M_LANGUAGE_TOKEN = re.compile(r"__([a-z]{2,3}(?:[_-][A-Za-z]+)?)__")


def _split_codes(codes: str) -> tuple[str, ...]:
    return tuple(codes.split())


# These are the published models' languages in the order of their ids, for files that don't list the ids.
NLLB_200 = _split_codes("""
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
MBART_50 = _split_codes("""
    ar_AR cs_CZ de_DE en_XX es_XX et_EE fi_FI fr_XX gu_IN hi_IN it_IT ja_XX kk_KZ ko_KR lt_LT lv_LV my_MM ne_NP nl_XX
    ro_RO ru_RU si_LK tr_TR vi_VN zh_CN af_ZA az_AZ bn_IN fa_IR he_IL hr_HR id_ID ka_GE km_KH mk_MK ml_IN mn_MN mr_IN
    pl_PL ps_AF pt_XX sv_SE sw_KE ta_IN te_IN th_TH tl_XX uk_UA ur_PK xh_ZA gl_ES sl_SI
""")
MBART_25 = frozenset(MBART_50[:25])  # The older mBART-25 has only these.
M2M_100 = _split_codes("""
    af am ar ast az ba be bg bn br bs ca ceb cs cy da de el en es et fa ff fi fr fy ga gd gl gu ha he hi hr ht hu hy id
    ig ilo is it ja jv ka kk km kn ko lb lg ln lo lt lv mg mk ml mn mr ms my ne nl no ns oc or pa pl ps pt ro ru sd si
    sk sl so sq sr ss su sv sw ta th tl tn tr uk ur uz vi wo xh yi yo zh zu
""")
WMT_21 = _split_codes("en ha is ja cs ru zh de")
M2M_LANGUAGE_SETS = {"m2m100": M2M_100, "wmt21": WMT_21}


class T5Tokenizer(FastTokenizer, WithLanguageTags):
    """The tokenizer of T5, Flan-T5, mT5 and MADLAD-400, and that of CodeT5, which puts `<s>` before each text."""

    kind = "t5"
    file_choices = ((TOKENIZER_FILE,), (T5_SENTENCEPIECE_FILE,), ("vocab.json", "merges.txt"))
    tag_template = "<2{}>"
    tag_pattern = re.compile(r"\s*(<2\w[\w-]*>)\s*")

    def __init__(self, files: Mapping[str, bytes]) -> None:
        super().__init__(files)
        tags = (MADLAD_LANGUAGE_TAG.fullmatch(piece.lstrip("▁")) for piece in self._pieces.values() if "<2" in piece)
        self.languages = tuple(dict.fromkeys(tag[1] for tag in tags if tag))
        self.source_start = self.target_start = tuple(json.loads(files.get(START_IDS_FILE, b"[]")))
        # SentencePiece, which most were trained with, drops spaces at the ends. Some of their files don't.
        self._stripped = " " if any(token.content == "\n" for token in self.added) else None
        if self.source_start and isinstance(self._tokenizer.decoder, decoders.ByteLevel):
            self._stripped = ""

    @classmethod
    def complete_files(cls, files: Mapping[str, bytes], rows: int | None) -> Mapping[str, bytes]:
        if "merges.txt" in files and TOKENIZER_FILE not in files:  # CodeT5 has BART's kind of files.
            files = BartTokenizer.complete_files(files, rows)
        if TOKENIZER_FILE in files:
            start = read_start_ids(files)
            return {**files, START_IDS_FILE: json.dumps(start).encode()} if start else files
        proto = read_sentencepiece(files[T5_SENTENCEPIECE_FILE], T5_SENTENCEPIECE_FILE, "UNIGRAM")
        pieces, unknown_id = scored_pieces(proto), proto.trainer_spec.unk_id
        count = read_tokenizer_config(files).get("extra_ids", DEFAULT_SENTINELS)
        if rows is not None and len(pieces) + count > rows:
            count = 0  # transformers would give them ids that the model has no rows for.
        sentinels = special_tokens(map(sentinel_name, reversed(range(count))), len(pieces))
        control = [
            AddedToken(token, entry.piece, special=True)
            for token, entry in enumerate(proto.pieces)
            if entry.type in (entry.CONTROL, entry.UNKNOWN) or entry.piece in CONTROL_TOKENS
        ]
        model = unigram_model(proto, pieces + [(token.content, 0.0) for token in sentinels], unknown_id)
        return with_definition(
            files, build_definition(proto, model, control + sentinels, pre_tokenizer=T5_PRE_TOKENIZER)
        )

    def encode_source(self, texts: Sequence[str]) -> list[list[int]]:
        return self.encode_target([self._add_tag(text) for text in texts])

    def encode_target(self, texts: Sequence[str]) -> list[list[int]]:
        return super().encode_target([text.strip(self._stripped) for text in texts])

    def split_language_tag(self, text: str) -> tuple[str, str]:
        return super().split_language_tag(text) if self.languages else ("", text)

    def _collected_tokens(self) -> AddedTokensById:
        # An added token absorbs the spaces before it. With some files, they would otherwise become a token.
        return {token_id: token | {"lstrip": True} for token_id, token in super()._collected_tokens().items()}

    def _find_control_tokens(self) -> Collection[int]:
        # MADLAD-400 pads with <s>. Only the first ids count, since a <s> added to a T5 later is meant to match input.
        return [token for token in range(3) if self.piece(token) in ("<s>", *CONTROL_TOKENS)]


class BartTokenizer(FastTokenizer):
    """The tokenizer of BART: byte-level BPE, with `<s>` before each text."""

    kind = "bart"
    file_choices = ((TOKENIZER_FILE,), ("vocab.json", "merges.txt"))
    space_marks = "ĉĊċČčĜĝĞğĠÂłħ"  # Byte-level BPE writes the spaces of ASCII and Latin-1 like this.

    def __init__(self, files: Mapping[str, bytes]) -> None:
        super().__init__(files)
        self.source_start = self.target_start = (self._control_ids["<s>"],)

    def readable_piece(self, token: int) -> str:
        """Undo the byte-level encoding, which writes a space as Ġ, and é as Ã©."""
        return self.piece(token) if token in self._skipped_ids else self._tokenizer.decode([token]) or self.piece(token)

    @classmethod
    def complete_files(cls, files: Mapping[str, bytes], rows: int | None) -> Mapping[str, bytes]:
        # In transformers, this setting overrides `tokenizer.json`.
        adds_space = bool(read_tokenizer_config(files).get("add_prefix_space"))
        definition = (
            msgspec.json.decode(files[TOKENIZER_FILE]) if TOKENIZER_FILE in files else _definition_from_merges(files)
        )
        if definition["model"]["vocab"].get(MASK, -1) == rows:
            return cls.complete_files(_without_mask(files, definition), rows)
        if TOKENIZER_FILE in files and definition["pre_tokenizer"].get("add_prefix_space", adds_space) == adds_space:
            return files
        return with_definition(files, definition | {"pre_tokenizer": BYTE_LEVEL | {"add_prefix_space": adds_space}})


def _without_mask(files: Mapping[str, bytes], definition: Definition) -> dict[str, bytes]:
    """Remove `<mask>`. The embedding tables of bart-large-cnn and its descendants end just before that id."""
    token = definition["model"]["vocab"].pop(MASK)
    added = [entry for entry in definition["added_tokens"] if entry["id"] != token]
    remaining = {name: contents for name, contents in files.items() if name not in ("vocab.json", "merges.txt")}
    if (settings := read_tokenizer_config(files)).get("added_tokens_decoder", {}).pop(str(token), None):
        remaining[TOKENIZER_CONFIG_FILE] = msgspec.json.encode(settings)
    return with_definition(remaining, {"pre_tokenizer": BYTE_LEVEL} | definition | {"added_tokens": added})


def _definition_from_merges(files: Mapping[str, bytes]) -> Definition:
    ids = msgspec.json.decode(files["vocab.json"], type=dict[str, int])
    lines = files["merges.txt"].decode().splitlines()
    merges = [line.split(" ") for line in lines if line and not line.startswith("#version")]
    special = [name for name in (*FAIRSEQ_CONTROL_TOKENS, MASK) if name in ids]
    added = [asdict(AddedToken(ids[name], name, special=True, lstrip=name == MASK)) for name in special]
    model = {"type": "BPE", "vocab": ids, "merges": merges}
    post_processor: Definition = {"type": "RobertaProcessing", "cls": ("<s>", ids["<s>"]), "sep": ("</s>", ids["</s>"])}
    post_processor |= {"trim_offsets": True, "add_prefix_space": False}
    return {
        "version": "1.0",
        "added_tokens": added,
        "post_processor": post_processor,
        "decoder": BYTE_LEVEL,
        "model": model,
    }


class MarianTokenizer(SentencePieceTokenizer, WithLanguageTags):
    """The tokenizer of Marian models: a SentencePiece model for each side, and one shared `vocab.json`."""

    kind = "marian"
    file_choices = (("source.spm", "target.spm", "vocab.json"),)
    tag_template = ">>{}<<"
    tag_pattern = re.compile(r"\s*(>>[^<>\s]+<<)\s*")

    def __init__(self, files: Mapping[str, bytes]) -> None:
        super().__init__(files)
        processor = import_extra("sentencepiece", "sentencepiece", "A Marian model").SentencePieceProcessor
        self._source, self._target = (processor(model_proto=files[name]) for name in ("source.spm", "target.spm"))
        self._set_vocabulary(json.loads(files["vocab.json"]), CONTROL_TOKENS)
        config = read_tokenizer_config(files)
        self.source_language, self.target_language = (
            str(config.get(f"{side}_lang") or "") or None for side in ("source", "target")
        )
        self.languages = tuple(piece[2:-2] for piece in self._text_ids if self.tag_pattern.fullmatch(piece))

    def encode_source(self, texts: Sequence[str]) -> list[list[int]]:
        parts = (self.split_language_tag(self._add_tag(text)) for text in texts)
        return [self._encode(self._source, rest, tag.split()) for tag, rest in parts]

    def encode_target(self, texts: Sequence[str]) -> list[list[int]]:
        return [self._encode(self._target, text) for text in texts]


class FairseqTokenizer(FastTokenizer, WithLanguageTokens):
    """The base of NLLB's and mBART's tokenizers, whose language tokens come after the ordinary pieces."""

    file_choices = ((TOKENIZER_FILE,), (FAIRSEQ_SENTENCEPIECE_FILE,))
    published_languages: ClassVar[tuple[str, ...]]

    def __init__(self, files: Mapping[str, bytes]) -> None:
        super().__init__(files)
        by_id = sorted(self._control_ids.items(), key=lambda each: each[1])
        self.language_ids = {piece: token for piece, token in by_id if LANGUAGE_CODE.fullmatch(piece)}
        self.languages = tuple(self.language_ids)
        if not self.languages:
            raise ValueError("it has no language tokens.")

    def _find_control_tokens(self) -> Collection[int]:
        added = (token.content for token in self.added if LANGUAGE_CODE.fullmatch(token.content))
        control = {*FAIRSEQ_CONTROL_TOKENS, *self.published_languages, *added}
        return [token for token, piece in self._pieces.items() if piece in control]


def _fairseq_special_tokens(files: Mapping[str, bytes], piece_count: int, languages: Sequence[str]) -> list[AddedToken]:
    """Return the special tokens before and after the ordinary pieces. Ids default to the published models' order."""
    listed = [token for token in read_added_tokens(files) if token.id >= piece_count]
    if any(token.content in languages for token in listed):
        later = [replace(token, special=True) if token.content in languages else token for token in listed]
    else:
        later = special_tokens([*languages, "<mask>"], piece_count)
    return special_tokens(FAIRSEQ_CONTROL_TOKENS) + later


class MbartTokenizer(FairseqTokenizer):
    """The tokenizer of mBART-50."""

    kind = "mbart"
    published_languages = MBART_50

    def __init__(self, files: Mapping[str, bytes]) -> None:
        super().__init__(files)
        class_name = str(read_tokenizer_config(files).get("tokenizer_class")).removesuffix("Fast")
        if class_name == "MBartTokenizer" or (class_name != "MBart50Tokenizer" and set(self.languages) == MBART_25):
            raise _mbart_25_error()

    @classmethod
    def complete_files(cls, files: Mapping[str, bytes], rows: int | None) -> Mapping[str, bytes]:
        if TOKENIZER_FILE in files:
            return files
        proto = read_sentencepiece(files[FAIRSEQ_SENTENCEPIECE_FILE], FAIRSEQ_SENTENCEPIECE_FILE, "UNIGRAM")
        pieces = fairseq_pieces(proto)
        if rows == len(pieces) + len(MBART_25) + 1:
            raise _mbart_25_error()
        added = _fairseq_special_tokens(files, len(pieces), MBART_50)
        # transformers looks for the languages among the pieces.
        for token in added:
            if token.id == len(pieces):
                pieces.append((token.content, 0.0))
        model = unigram_model(proto, pieces, FAIRSEQ_CONTROL_TOKENS.index("<unk>"))
        return with_definition(files, build_definition(proto, model, added, [STRIP_RIGHT, COLLAPSE_SPACES]))


def _mbart_25_error() -> TransformerError:
    return TransformerError(
        "mBART-25's tokenizer (MBartTokenizer) isn't supported: it puts the language after the text. mBART-50's is."
    )


class NllbTokenizer(FairseqTokenizer):
    """The tokenizer of NLLB-200."""

    kind = "nllb"
    published_languages = NLLB_200

    @classmethod
    def complete_files(cls, files: Mapping[str, bytes], rows: int | None) -> Mapping[str, bytes]:
        if read_tokenizer_config(files).get("legacy_behaviour"):
            raise TransformerError(
                "The tokenizer's setting legacy_behaviour = true isn't supported: it puts the language after the text. "
                "NLLB-200 was trained without it, so unless this model was fine-tuned with it, set it to false."
            )
        if TOKENIZER_FILE in files:
            return files
        proto = read_sentencepiece(files[FAIRSEQ_SENTENCEPIECE_FILE], FAIRSEQ_SENTENCEPIECE_FILE, "BPE")
        pieces = fairseq_pieces(proto)
        added = _fairseq_special_tokens(files, len(pieces), NLLB_200)
        return with_definition(files, build_definition(proto, bpe_model(proto, pieces), added, [COLLAPSE_SPACES]))


class M2m100Tokenizer(SentencePieceTokenizer, WithLanguageTokens):
    """The tokenizer of M2M100: one SentencePiece model, and a `vocab.json` whose ids the language tokens follow."""

    kind = "m2m100"
    file_choices = ((FAIRSEQ_SENTENCEPIECE_FILE, "vocab.json"),)

    def __init__(self, files: Mapping[str, bytes]) -> None:
        super().__init__(files)
        processor = import_extra("sentencepiece", "sentencepiece", "An M2M100 model").SentencePieceProcessor
        self._target = processor(model_proto=files[FAIRSEQ_SENTENCEPIECE_FILE])
        ids: dict[str, int] = json.loads(files["vocab.json"])
        if (language_set := read_tokenizer_config(files).get("language_codes", "m2m100")) not in M2M_LANGUAGE_SETS:
            raise TransformerError(f"The tokenizer's setting language_codes = {language_set!r} isn't supported.")
        # transformers derives these ids from the length of `vocab.json`, whatever the lists of added tokens say.
        published = {code: token for token, code in enumerate(M2M_LANGUAGE_SETS[language_set], len(ids))}
        added = {match[1]: token.id for token in self.added if (match := M2M_LANGUAGE_TOKEN.fullmatch(token.content))}
        self.language_ids = published | {code: token for code, token in added.items() if code not in published}
        self.languages = tuple(self.language_ids)
        tokens = {f"__{code}__": token for code, token in self.language_ids.items()}
        self._set_vocabulary(ids | tokens, {*FAIRSEQ_CONTROL_TOKENS, *tokens})
        if read_tokenizer_config(files).get("split_special_tokens"):
            self._added_pattern = None  # SentencePiece then splits all the text, and added tokens only supply ids.

    def encode_source(self, texts: Sequence[str]) -> list[list[int]]:
        return [[*self.source_start, *self._encode(self._target, text)] for text in texts]

    def encode_target(self, texts: Sequence[str]) -> list[list[int]]:
        return [[*self.target_start, *self._encode(self._target, text)] for text in texts]


# The keys are the tokenizer kinds that a model's folder records.
IMPORTED_TOKENIZERS: dict[str, type[ImportedTokenizer]] = {
    each.kind: each
    for each in (T5Tokenizer, MarianTokenizer, BartTokenizer, NllbTokenizer, M2m100Tokenizer, MbartTokenizer)
} | {each.kind: each for each in (WordPieceTokenizer, ByteTokenizer)}
TOKENIZERS: dict[str, type[Tokenizer]] = {BpeTokenizer.kind: BpeTokenizer, **IMPORTED_TOKENIZERS}


def make_tokenizer(kind: str, files: Mapping[str, bytes], model_name: str) -> Tokenizer:
    """Build a tokenizer from the files stored in one of our folders."""
    with _tokenizer_errors(model_name):
        return TOKENIZERS[kind](files)


def import_tokenizer(kind: str, files: Mapping[str, bytes], model_name: str, rows: int | None = None) -> Tokenizer:
    """Build a tokenizer from the files that transformers wrote. `rows` is the model's vocab_size."""
    with _tokenizer_errors(model_name):
        return IMPORTED_TOKENIZERS[kind](with_added_tokens(IMPORTED_TOKENIZERS[kind].complete_files(files, rows)))


@contextlib.contextmanager
def _tokenizer_errors(model_name: str) -> Iterator[None]:
    try:
        yield
    except TransformerError:
        raise
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise TransformerError(f"{model_name}: its tokenizer can't be read: {first_line(error)}") from error
