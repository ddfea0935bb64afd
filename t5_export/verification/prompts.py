"""The built-in text of verification, as pairs of an input and a plausible target."""

_GERMAN = "translate English to German: "
_FRENCH = "translate English to French: "

_REPORT = (
    "The town council voted on Tuesday to rebuild the old river bridge, which has been closed to "
    "lorries since engineers found cracks in two of its five arches last spring. The work will cost "
    "about 4.2 million euros and take eighteen months. Shop owners on the north bank said that the "
    "long detour had cut their takings by a third, and asked for a temporary footbridge. The mayor "
    "promised an answer before the end of the year, but warned that the regional government had not "
    "yet agreed to pay its share. A ferry will run every twenty minutes until then, and school buses "
    "will be allowed to cross one at a time."
)

# Between them these have sentinels, unknown characters, no text at all, and a length that reaches
# the last position bucket.
PAIRS = (
    (_GERMAN + "The house is wonderful.", "Das Haus ist wunderbar."),
    (_FRENCH + "We missed the last train and had to walk home.", "Nous avons raté le dernier train."),
    ("The <extra_id_0> walks in <extra_id_1> park.", "<extra_id_0> dog <extra_id_1> the <extra_id_2>"),
    ("question: Who wrote it? context: Zoë Müller wrote it in 2019 (東京).", "Zoë Müller"),
    ("", "Yes."),
    ("summarize: " + _REPORT, "the town council voted on Tuesday to rebuild the old river bridge ."),
)

# A quantized model is judged by averages, which need more text.
MORE_PAIRS = (
    (
        _GERMAN + "Prices rose faster than wages for the third year in a row.",
        "Die Preise stiegen das dritte Jahr in Folge schneller als die Löhne.",
    ),
    (
        _GERMAN + "Please close the window before you leave the office.",
        "Bitte schließen Sie das Fenster, bevor Sie das Büro verlassen.",
    ),
    (
        _GERMAN + "The doctor said that he should rest for a week.",
        "Der Arzt sagte, dass er sich eine Woche ausruhen solle.",
    ),
    (
        _GERMAN + "Nobody knows how long the negotiations will last.",
        "Niemand weiß, wie lange die Verhandlungen dauern werden.",
    ),
    (
        _GERMAN + "The museum is closed on Mondays and public holidays.",
        "Das Museum ist montags und an Feiertagen geschlossen.",
    ),
    (
        _GERMAN + "Our team won the match in the final minute.",
        "Unsere Mannschaft gewann das Spiel in der letzten Minute.",
    ),
    (
        _GERMAN + "The government wants to build 40,000 new homes.",
        "Die Regierung will 40.000 neue Wohnungen bauen.",
    ),
    (
        _GERMAN + "I have never seen so much snow in April.",
        "Ich habe noch nie so viel Schnee im April gesehen.",
    ),
    (
        _FRENCH + "The children are playing in the garden behind the school.",
        "Les enfants jouent dans le jardin derrière l'école.",
    ),
    (
        _FRENCH + "This report was published by the ministry last month.",
        "Ce rapport a été publié par le ministère le mois dernier.",
    ),
    (
        _FRENCH + "Could you tell me where the nearest station is?",
        "Pourriez-vous me dire où se trouve la gare la plus proche?",
    ),
    (
        _FRENCH + "The company expects its sales to fall next year.",
        "L'entreprise s'attend à une baisse de ses ventes l'an prochain.",
    ),
    ("question: How long will the work take? context: " + _REPORT, "eighteen months"),
    (
        "summarize: Heavy rain flooded dozens of cellars overnight, and firefighters were called out "
        "more than two hundred times. Nobody was hurt.",
        "heavy rain flooded dozens of cellars overnight . nobody was hurt .",
    ),
    ("cola sentence: The books is on the table.", "unacceptable"),
    ("sst2 sentence: A warm, funny and beautifully acted film.", "positive"),
    ("mnli hypothesis: It is dry outside. premise: It has rained all day.", "contradiction"),
    (
        "Answer the question. Why do leaves change colour in autumn?",
        "The trees stop making chlorophyll as the days get shorter.",
    ),
)

# Quantization is tuned on these, so that the gate judges it on text that it has not seen.
CALIBRATION_PAIRS = (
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
