"""The words that are watched. The built-in translations are model-written."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

ENGLISH = "en"

_TABLE = """\
en;de;fr;es;pt;it;tr;id;vi;ru;zh;ja;ko;ar;hi
heart;Herz;cœur;corazón;coração;cuore;kalp;jantung;trái tim;сердце;心脏;心臓;심장;قلب;हृदय
being;Sein;être;ser;ser;essere;varlık;keberadaan;tồn tại;бытие;存在;存在;존재;وجود;अस्तित्व
consciousness;Bewusstsein;conscience;conciencia;consciência;coscienza;bilinç;kesadaran;ý thức;сознание;意识;意識;의식;وعي;चेतना
emergence;Emergenz;émergence;surgimiento;surgimento;emersione;belirme;kemunculan;sự xuất hiện;возникновение;涌现;創発;창발;انبثاق;उद्भव
water;Wasser;eau;agua;água;acqua;su;air;nước;вода;水;水;물;ماء;पानी
mother;Mutter;mère;madre;mãe;madre;anne;ibu;mẹ;мать;母亲;母;어머니;أم;माँ
music;Musik;musique;música;música;musica;müzik;musik;âm nhạc;музыка;音乐;音楽;음악;موسيقى;संगीत
freedom;Freiheit;liberté;libertad;liberdade;libertà;özgürlük;kebebasan;tự do;свобода;自由;自由;자유;حرية;स्वतंत्रता
city;Stadt;ville;ciudad;cidade;città;şehir;kota;thành phố;город;城市;都市;도시;مدينة;शहर
war;Krieg;guerre;guerra;guerra;guerra;savaş;perang;chiến tranh;война;战争;戦争;전쟁;حرب;युद्ध
book;Buch;livre;libro;livro;libro;kitap;buku;sách;книга;书;本;책;كتاب;किताब
night;Nacht;nuit;noche;noite;notte;gece;malam;đêm;ночь;夜晚;夜;밤;ليل;रात"""  # noqa: E501, RUF001


@dataclass(frozen=True)
class Word:
    concept: str
    language: str
    text: str


_LANGUAGES, *_ROWS = (line.split(";") for line in _TABLE.splitlines())
BUILT_IN = tuple(Word(row[0], language, text) for row in _ROWS for language, text in zip(_LANGUAGES, row, strict=True))

GUARDED = tuple(word for word in BUILT_IN if word.language in (ENGLISH, "fr", "es"))
"""Few and short, since every attempt at an edit reads them."""


def with_own(own: Iterable[Word]) -> tuple[Word, ...]:
    """A caller's word takes the place of the built-in one for its concept, in any letter case, and language."""
    names: dict[str, str] = {}
    words = (replace(one, concept=names.setdefault(one.concept.casefold(), one.concept)) for one in (*BUILT_IN, *own))
    return tuple({(word.concept, word.language): word for word in words}.values())


def named_by(words: Iterable[Word], targets: Iterable[str]) -> frozenset[str]:
    """The sentinels that are themselves among the targets, in any of their languages."""
    removed = {target.casefold().removeprefix("the ") for target in targets}
    return frozenset(
        word.concept for word in words if not removed.isdisjoint((word.text.casefold(), word.concept.casefold()))
    )
