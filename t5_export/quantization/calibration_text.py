"""The text that quantization is tuned on. The quality gate has other text, which it has not seen."""

_GERMAN = "translate English to German: "
_FRENCH = "translate English to French: "

PAIRS = (
    (
        _GERMAN + "Police are looking for two men who left the bank shortly after noon.",
        "Die Polizei sucht zwei Männer, die die Bank kurz nach Mittag verlassen haben.",
    ),
    (
        _GERMAN + '"We are very proud of her," the coach told reporters on Sunday.',
        '"Wir sind sehr stolz auf sie", sagte der Trainer am Sonntag vor Journalisten.',
    ),
    (
        _GERMAN + "In 2018, exports to China grew by 12.5 percent.",
        "Im Jahr 2018 wuchsen die Ausfuhren nach China um 12,5 Prozent.",
    ),
    (_GERMAN + "Why didn't you call me yesterday?", "Warum hast du mich gestern nicht angerufen?"),
    (
        _FRENCH + "The new law comes into force on 1 January.",
        "La nouvelle loi entre en vigueur le 1er janvier.",
    ),
    (
        _FRENCH + "She has lived in Montreal since she was six.",
        "Elle vit à Montréal depuis l'âge de six ans.",
    ),
    ("translate English to Romanian: Thank you for your letter.", "Vă mulțumesc pentru scrisoare."),
    (
        "summarize: Astronomers have found water vapour around a planet 110 light years away. The "
        "planet, which is twice as wide as the Earth, circles a cool red star every 33 days. Dr. "
        "Amara Okafor, who led the study, said it was too early to talk of life: the surface may be "
        "crushed under a thick layer of hydrogen. A larger telescope, due to be launched in March, "
        "should settle the question.",
        "astronomers have found water vapour around a planet 110 light years away . it is too early "
        "to talk of life .",
    ),
    (
        "question: What does the valve do? context: The valve (part no. 7-B) stops fuel from flowing back.",
        "stops fuel from flowing back",
    ),
    ("stsb sentence1: A man is playing a guitar. sentence2: Someone plays an instrument.", "3.2"),
    (
        "Thank you <extra_id_0> me to your party <extra_id_1> week.",
        "<extra_id_0> for inviting <extra_id_1> last",
    ),
    (
        "Write a short reply to this review: the soup was cold and the waiter was rude!",
        "We are sorry to hear that, and hope that you will give us another chance.",
    ),
)
