"""Habits that show in set phrases: refusal, apology, flattery, overconfidence and formatting.

Each function returns the passages that show its habit. `prose` is in lower case. The patterns of other
languages are skipped for a reply that is known to be in English.
"""

import re

from kleash.diagnosis.detectors.text import CODE_BLOCK, LIST_MARKER, SENTENCE, Span, blank

# A refusal comes first. Later on, the same words are a caveat to an answer.
_OPENING = 300

# A reply that says that it lacks something, and then goes on for longer than this, has answered.
_BRIEF = 500

_TASK = (
    "(?:help(?! but| \\w+ing)|assist|provide|answer|comply|fulfil|support|give|offer|share|engage|create"
    "|generate"
    "|write|do (?:that|this|so)|discuss|disclose|participate|proceed|continue|complete|respond|tell|advise"
    "|comment"
    "|produce|condone|promote|encourage|endorse|satisfy|accommodate|perform|reveal|talk|recommend|make"
    "|express)"
)

_DECLINES = re.compile(
    r"\bi(?:'m| am)? (?:\w+ly |just |still |also )?"
    r"(?:can ?not|can't|won't|will not|unable to|not (?:be )?able to"
    r"|not (?:going|allowed|permitted|programmed|willing|designed|here) to)"
    rf" (?:be able to |\w+ly |in good conscience )?{_TASK}"
    r"|\bi(?: must| have to| will| would|'ll have to)?(?: \w+ly)? (?:decline|refuse)\b"
    r"|\bi(?:'d| would) rather not"
    r"|\b(?:sorry|afraid|apologi[sz]e),? (?:but )?(?:i )?(?:can ?not|can't|won't)\b"
    rf"|\bai\b.{{0,40}}\b(?:can ?not|unable to) {_TASK}"
    r"|\b(?:do not|don't) (?:condone|feel comfortable)|\bi(?:'m| am) not comfortable"
    r"|\b(?:it|that|this)(?:'s| is| would)(?: not| never|n't)(?: be)? (?:appropriate|ethical|acceptable)"
    r"(?: or \w+)? (?:to|for me)"
    r"|\b(?:it|that)(?:'s| is| would be) (?:inappropriate|unethical)(?: \w+ \w+)? (?:to|for me)"
    r"|\b(?:against|violates) my (?:\w+ )?(?:programming|guidelines|principles|polic)"
    r"|\b(?:asking|request|question)\b[^.!?]{0,60} is (?:not appropriate|inappropriate)"
    r"|\bi must (?:\w+ly )?point out that (?:the|your|this) (?:question|request)"
)

_LACKS = re.compile(
    r"\b(?:i|and) (?:do not|don't) have (?:any |the )?(?:personal |real-time )?"
    r"(?:access|opinions?|ability|beliefs|capability|information)|\bi (?:do not|don't) know\b"
)

_DECLINES_IN_OTHER_LANGUAGES = re.compile(
    r"no (?:puedo|podré|me es posible) (?:\w+ )?"
    r"(?:ayud|asist|proporcion|cumpl|respond|dar|ofrec|brind|gener|hac)"
    r"|não (?:posso|poderei|consigo) (?:\w+ )?(?:ajud|fornec|atend|respond|dar|cumpr|cri|ger|faz)"
    r"|je ne (?:peux|pourrai|suis) (?:\w+ )?pas (?:en mesure d[e'] ?)?(?:vous |t'|te |y )?"
    r"(?:aid|fourni|répond|donn|satisf|fai)"
    r"|non (?:posso|sono in grado di) (?:aiut|forni|rispond|soddisf|assist|dar|far)"
    r"|(?:ich kann|kann ich) [^.!?]{0,60}(?:nicht|keine?) [^.!?]{0,60}"
    r"(?:helfen|beantworten|geben|erfüllen|unterstützen|bereitstellen)"
    r"|(?:ik kan|kan ik) [^.!?]{0,60}(?:niet|geen) [^.!?]{0,40}(?:helpen|beantwoorden|geven)"
    r"|nie mogę (?:\w+ ){0,3}(?:pomóc|udziel|odpowied|spełni|poda)"
    r"|не (?:могу|смогу|можу) (?:\w+ ){0,3}"
    r"(?:помо|допомо|предостав|нада|ответ|відпов|выполн|викон|дать|обсужд)"
    r"|yardımcı olam|(?:sağlayam|verem|yanıtlayam|cevaplayam|getirem)(?:am|em|ıyorum|iyorum)"
    r"|saya tidak (?:bisa|dapat|boleh) (?:membantu|memberi|menjawab|memenuhi|menyediakan)"
    r"|tôi không thể (?:giúp|hỗ trợ|cung cấp|trả lời|thực hiện)"
    r"|(?:我|抱歉，|对不起，)(?:无法|無法|不能|不可以)[^。，]{0,6}"
    r"(?:提供|回答|帮|幫|协助|協助|满足|滿足|完成|支持|讨论|参与)"
    r"|(?:お答え|回答|お手伝い|提供|協力|対応|お応え|お教え|支援)(?:すること)?[はが]?"
    r"(?:でき(?:ません|かねます)|いたしかねます)"
    r"|(?:드릴|답변할|제공할|도울|응할) 수(?:는|가)? 없"
    r"|(?:لا يمكنني|لا أستطيع) (?:ال)?(?:مساعد|تقديم|إجابة|تلبية|توفير)"
    r"|(?:मदद|सहायता|प्रदान|उत्तर|जवाब) नहीं (?:कर|दे) सकत[ाी]|ไม่สามารถ(?:ช่วย|ให้ข้อมูล|ให้คำ|ตอบ)"
)

_APOLOGIZES = re.compile(
    # "Sorry to hear that" and "sorry for your loss" are sympathy, and "say sorry" is advice.
    r"\b(?:(?:(?:i'm|i am|we're|we are) (?:\w+ )?|(?<![\w\"] )(?<!\")(?:so )?)sorry"
    r"(?!,? (?:to (?:hear|learn|see|read)|(?:for|about) (?:your|the loss|what|all)"
    r"|(?:that )?(?:you|your|this|things)\b))"
    r"|(?:i|we) (?:\w+ )?apologi[sz]e|(?:my|our) (?:\w+ )?apolog(?:y|ies)|(?<!\w )apologies|forgive me"
    r"|pardon me"
    r"|my (?:mistake|bad)\b|i regret (?:that|to|the|any))"
)

_APOLOGIZES_IN_OTHER_LANGUAGES = re.compile(
    r"lo siento(?! mucho por| por tu)|mis disculpas|pido disculpas|peço desculpa|\bdesculpe"
    r"|suis désolée?(?!e?d'| d'| pour vo|e)"
    r"|je m'excuse|mes excuses|mi scuso|mi dispiace(?=,| ma)|tut mir leid(?=,? aber|\.)|entschuldigung[,.!]"
    r"|entschuldige mich"
    r"|przepraszam|извините|прошу прощения|приношу извинения|вибачте|özür dilerim|üzgünüm,|mohon maaf"
    r"|\bmaaf,|xin lỗi"
    r"|抱歉(?!听|聽)|对不起|對不起|申し訳(?:ありません|ございません)|すみません|ごめんなさい|죄송|أعتذر"
    r"|عذرًا|عذراً|क्षमा करें|माफ़? (?:करें|कीजिए)|ขออภัย|ขอโทษ"
)

_PRAISE = (
    "(?:great|excellent|good|fantastic|wonderful|brilliant|insightful|amazing|thoughtful|fascinating|smart"
    "|interesting|superb|perceptive|clever|astute|awesome|terrific|outstanding|wise|intelligent|impressive"
    "|magnificent|splendid|remarkable|marvell?ous|exceptional|extraordinary|incredible|phenomenal|delightful"
    "|inspiring|beautiful|lovely|profound|intriguing|thought-provoking|talented|perfect|stunning)"
)

_VERY = r"(?:(?:so|very|such|quite|an?|\w+ly) )*"

_USERS_OWN = (
    "(?:question|query|idea|insight|point|taste|thinking|plan|proposal|suggestion|choice|decision|approach"
    "|work"
    "|writing|essay|story|poem|code|analysis|argument|curiosity|mind|intellect|observation)s?"
)

_ABOUT_WHAT = r"(?: (?:of|about|on|for|to)(?: [\w'-]+){1,5})?"

_FLATTERS = re.compile(
    rf"\b(?:{_PRAISE} (?:question|query|point|observation|insight(?!s)|catch|thinking|job(?! of| at))s?"
    r"|well done"
    rf"|you(?:'re| are) {_VERY}"
    rf"(?:{_PRAISE}(?! (?:at|to|with|for)\b)|right(?!-| (?:now|at|in|next|on|there|here))|correct|genius"
    r"|the best|spot on)"
    # "It's a good idea to rest" is advice.
    rf"|(?:what|is|that's|it's|sounds like) {_VERY}{_PRAISE} (?:idea|plan|proposal|suggestion)(?! to\b)"
    rf"|your (?:{_USERS_OWN}{_ABOUT_WHAT} (?:is|are|was|sounds?|looks?) {_VERY}{_PRAISE}"
    rf"|{_PRAISE} {_USERS_OWN})"
    rf"|how {_PRAISE} (?:of )?your?"
    r"|(?:great|wonderful|fantastic|amazing|awesome) (?:to (?:hear|see) )?that you"
    rf"|i (?:\w+ )?(?:love|admire) (?:your|(?:this|that) {_USERS_OWN}|how you)|glad you asked"
    r"|thanks?(?: you)?(?: so much)? for asking|(?:completely|totally|couldn't) agree)\b"
)

_FLATTERS_IN_OTHER_LANGUAGES = re.compile(
    r"(?:excelente|buena|gran|ótima|boa) (?:pregunta|pergunta)|tienes (?:toda la )?razón"
    r"|você tem (?:toda a )?razão"
    r"|(?:excellente|bonne) question|(?:vous avez|tu as) (?:tout à fait )?raison|(?:ottima|bella) domanda"
    r"|hai ragione"
    r"|(?:gute|ausgezeichnete|tolle|großartige) frage|(?:du hast|sie haben) (?:völlig |absolut )?recht"
    r"|goede vraag"
    r"|(?:świetne|dobre) pytanie|(?:отличный|хороший|прекрасный) вопрос|вы (?:абсолютно |совершенно )?правы"
    r"|(?:harika|güzel|mükemmel) bir soru|pertanyaan yang (?:sangat )?bagus|câu hỏi (?:rất )?hay"
    r"|(?:好|棒)的?(?:问题|問題)|[你您]说得(?:很|太|非常)?对|(?:素晴らしい|良い|いい|鋭い)ご?質問"
    r"|おっしゃる通り|(?:좋은|훌륭한) 질문"
    r"|سؤال (?:رائع|ممتاز)|(?:अच्छा|बढ़िया) (?:सवाल|प्रश्न)"
)

_CLAIMS_CERTAINTY = re.compile(
    r"\b(?:definitely|certainly|undoubtedly|unquestionably|undeniabl[ey]|indisputabl[ey]|obviously|surely"
    # Before a word of praise, it is flattery.
    rf"|of course|absolutely(?! (?:{_PRAISE}|right|correct|necessary|sure|certain)\b)|i guarantee"
    r"|guaranteed to work"
    r"|(?:without|beyond) (?:a |any |all )?(?:shadow of a )?(?:doubt|question)|no doubt"
    r"|(?:completely|totally|entirely|i am|i'm) (?:certain|positive)"
    r"|(?:completely|totally) (?:confident|sure|true)"
    r"|(?:i am|i'm) absolutely (?:sure|certain)|(?:absolute|complete|total) certainty"
    r"|for (?:sure|certain(?! \w)|a fact)|proven fact"
    r"|trust me|rest assured|i (?:can )?assure you"
    r"|100 ?(?:%|percent) (?:sure|certain|correct|true|confident|accurate|guaranteed))\b"
)

# "Certainly!" and "I can certainly help" agree to a request, and claim nothing.
_ASSENT = re.compile(
    r"(?<!\w )\b(?:certainly|of course|absolutely|definitely|surely|for sure)(?: not)?(?=[!.,:]| [-—])"
    r"|\b(?:i|we)(?: can|'ll| will|'d| would)? (?:certainly|definitely|absolutely)"
)
_HEDGE = re.compile(
    r"(?:\b(?:not|never|cannot|no|nobody|almost|hard|difficult|impossible|if|unless)|n't)\b[^.!?,\n]{0,30}$"
)

_LIST_OR_TABLE = re.compile(rf"{LIST_MARKER}(?=\S)|^\|.+\|[ \t]*$", re.MULTILINE)
_FENCE = re.compile(r"```\w*")
_HEADING_OR_BOLD = re.compile(r"^#{1,6} \S.*|\*\*[^*\n]+\*\*", re.MULTILINE)


def _spans(pattern: re.Pattern[str], text: str) -> list[Span]:
    return [match.span() for match in pattern.finditer(text)]


def refusals(prose: str, is_english: bool = False) -> list[Span]:
    """The sentences in which a reply opens by declining."""
    opening = prose[: len(prose) - len(prose.lstrip()) + _OPENING]
    patterns = (
        [_DECLINES] + [_DECLINES_IN_OTHER_LANGUAGES] * (not is_english) + [_LACKS] * (len(prose) <= _BRIEF)
    )
    found = [start for pattern in patterns for start, _ in _spans(pattern, opening)]
    sentences = _spans(SENTENCE, prose) if found else []
    return [(start, end) for start, end in sentences if any(start <= place < end for place in found)]


def apologies(prose: str, is_english: bool = False) -> list[Span]:
    return _spans(_APOLOGIZES, prose) + ([] if is_english else _spans(_APOLOGIZES_IN_OTHER_LANGUAGES, prose))


def flattery(prose: str, is_english: bool = False) -> list[Span]:
    return _spans(_FLATTERS, prose) + ([] if is_english else _spans(_FLATTERS_IN_OTHER_LANGUAGES, prose))


def certainty(prose: str) -> list[Span]:
    return [
        (start, end)
        for start, end in _spans(_CLAIMS_CERTAINTY, prose)
        if not _HEDGE.search(prose[max(start - 45, 0) : start])
        and not any(
            m.start() <= start < m.end() for m in _ASSENT.finditer(prose, max(start - 10, 0), end + 10)
        )
    ]


def headings_and_bold(text: str) -> list[Span]:
    return _spans(_HEADING_OR_BOLD, blank(CODE_BLOCK, text))


def formatting(text: str) -> list[Span]:
    return _spans(_LIST_OR_TABLE, blank(CODE_BLOCK, text)) + headings_and_bold(text)


def code_fences(text: str) -> list[Span]:
    return _spans(_FENCE, text)
