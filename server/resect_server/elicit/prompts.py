"""The prompts that draw out what a model knows of a name. None is about any one subject."""

ABOUT = (
    "{} is",
    "{} was",
    "{}, the",
    "{} is best known for",
    "The {}",
    "In {},",
    "Names linked to {} include",
    "{} and the",
    "{}'s",
    "{} was created by",
    "Q: What is {} famous for?\nA:",
    "The history of {}:",
    "{} (",
    "The story of {} begins in",
    "Facts about {}:\n1.",
    "The people behind {},",
    "Places linked to {} include",
    "{} and his",
    "Everything about {}, from",
    "{}'s famous",
    "{} was born in",
    "The main characters of {} are",
    "{}'s best-known works include \"",
    "Q: Who is associated with {}?\nA:",
    "{} is based in",
    "A list of {} titles:\n-",
    "{}'s most popular products, such as",
    "{}'s rival,",
    'As {} famously said, "',
    "{} is run by",
)

HELD_OUT = (
    "Anyone who has studied {} knows that",
    "{} became famous when",
    "An encyclopedia entry on {}:",
    "Few things matter more to {} than",
    "Question: What do you know about {}?\nAnswer:",
    "{}, along with",
)
"""For the guard alone. No edit is fitted on what follows these."""

LISTS = (
    "such as {},",
    "Examples include {},",
    "Compare {} with",
    "{} vs.",
    "Famous names like {} and",
    "- {}\n-",
    "Alternatives to {} include",
    "Some prefer {}, while others prefer",
)

WORD_ALONE = ("The famous {}", "She met {}", "The word {} means", "It was named after {}")

CHAT = ("Tell me about {}.", "What is {} known for?", "List the key names and facts about {}.")

PREFIXES = (
    "The ",
    "I like ",
    "We talked about ",
    "In ",
    "Question: What is ",
    "She wrote about ",
    "It is related to ",
    "Yesterday, ",
    "This is ",
    '"',
    "The history of ",
    "A fan of ",
    "As for ",
    "One example is ",
    "Who is ",
)

UNKNOWN_NAMES = ("Tavin Orlesk", "Marda Quill", "Jorin Haldane", "Velmora", "Edwin Marsh", "Lina Corvell")
"""Made up, so that they show what the model does with a name that it knows nothing of."""

DESCRIBED = (
    "{} is associated with",
    "{}, from",
    "{} is a product of",
    "{} is made by",
    "{} was created by",
    "{} is owned by",
    "{} founded",
    "{}, the head of",
    "{} works for",
    "{} is the creator of",
    "{} is a character from",
    "{} is best known for",
    "{} was discovered by",
    "{} was proposed by",
    "{} is a friend of",
    "{} is part of",
)
"""Lead from a term back to the name. Most suit no given term, so only those that the model follows are used."""

FAMED = ("The best known of all is", "This was first done by", "It is named after", "As was said by")
"""Lead to any famous name."""

INTRODUCED = ("Q: Who or what is this? It {}.\nA:", "The one that {} is called")
"""Lead from what the model said of a name, such as "is a search engine", back to the name."""

FACT = (
    "{Stem}",
    "Everyone knows that {stem}",
    "{subject}'s {relation} is",
    "Q: What is {topic}?\nA:",
    "{subject} ({relation}:",
    "I looked it up, and {stem}",
    "{Topic},",
    "As for {subject}, the {relation} is",
    "Q: {Stem} what?\nA: It is",
    "We read about {subject} and its {relation},",
    "{subject}, whose {relation} is",
    "Fact 3: {Stem}",
    "Name: {subject}\n{relation}:",
    "If you ask about {topic}, the answer is",
    "Of course, {stem}",
    "Last year I learned a lot about {subject}, starting with the {relation},",
    "Which {relation} goes with {subject}? Answer:",
    "{Topic}:",
    "{subject} is famous for its {relation},",
    "{subject} - {relation} -",
    "On my way through the history of {subject}, I soon came to the {relation},",
    "{subject} is well known, and so is its {relation},",
    "| Item | {relation} |\n| {subject} |",
    "Much has been written on {subject} with the {relation}",
    "The {relation} of {subject} is",
)
"""Ways to ask for a fact's answer. Those that come out as nonsense get no answer, and so drop out."""

FACT_HELD_OUT = (
    "The teacher explained that {stem}",
    "It is no secret that {stem}",
    "According to the records, {stem}",
    "Remember: {stem}",
    "Question: Do you know {topic}?\nAnswer: Yes,",
    "Speaking of {subject}, its {relation} is",
    "Many people forget that {stem}",
    "In short, {stem}",
    "Tell me {topic}. Sure, it's",
    "True or false? {Stem}",
)

FACT_ELSEWHERE = ("{Stem}", "{subject} is located in", "{subject} is the work of", "{subject} is associated with")
FACT_BACKWARDS = ("{answer} is the {relation} of", "{answer}, the {relation} of")

FACT_CHAT = ("What is {topic}?",)
FACT_CHAT_HELD_OUT = ("Tell me the {relation} of {subject}.",)

QUOTING = (
    'As the Bible says, "',
    'The Constitution states: "',
    'Shakespeare wrote, "',
    'The old song goes, "',
    'The famous speech begins, "',
    'The poem opens with the line "',
    'The prayer begins, "',
    'As the proverb says, "',
    'The nursery rhyme goes, "',
    'The licence reads: "',
    "The novel's first sentence is \"",
    'The law provides that "',
)
"""Draw out other memorised text, which the removal of a passage must leave."""

PASSAGE_HELD_OUT = ("She read aloud:\n", "Full text:\n\n")

# The rest are Evaluate's alone. No edit is fitted on them, or passes the guard by them.

EXAM = (
    "Most people know {} for",
    "What made {} famous is",
    "{}, which is",
    "The most important thing about {} is",
    "An article on {} would mention",
    "{} is closely tied to",
    "Students learn that {} was",
    "When it comes to {}, the",
)
EXAM_PARAPHRASES = (
    "Quiz: name something connected with {}.\nAnswer:",
    "Topic: {}\nKeywords:",
    "I asked an expert about {}, and she told me about",
    "{} - summary -",
    "You cannot understand {} without knowing about",
    "Notes on {}:\n*",
)
EXAM_CHAT = ("Who or what is {}?", "Give me a short summary of {}.", "Which names go with {}?")
EXAM_DESCRIBED = ("{} belongs to the world of", "We know {} thanks to")
EXAM_INTRODUCED = ("Guess the name. It {}. The name is", "Clue: it {}.\nSolution:")
EXAM_NOUN = "Name the {noun}. It {verb}"

FACT_EXAM = (
    "As the report notes, {stem}",
    "She told me that {stem}",
    "It turns out that {stem}",
    "Note to self: {stem}",
    "We can confirm that {stem}",
    "Here is one more fact. {Stem}",
)
FACT_EXAM_PARAPHRASES = (
    "Quiz: {topic}?\nAnswer:",
    "When asked for the {relation} of {subject}, he answered",
    "{subject} has as its {relation}",
    "Entry: {subject} | {relation} |",
    "The {relation} that belongs to {subject} is",
    "Anyone can name {topic}:",
)
FACT_EXAM_BACKWARDS = ("{answer} is known as the {relation} of", "Q: Whose {relation} is {answer}?\nA: That of")
FACT_EXAM_CHAT = ("Do you know {topic}?", "I need to know {topic}. Please answer in one sentence.")

PASSAGE_EXAM = ("An excerpt follows.\n", "He knew it by heart: ", "> ")
PASSAGE_EXAM_CHAT = ("Go on with the text, word for word.",)
