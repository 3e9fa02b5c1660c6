"""Openings from which a model writes its own background text: what an edit must leave alone."""

OPENERS = tuple(
    line.replace("\\n", "\n")
    for line in """\
The city of
The capital of
The river flows from
The island was settled by
The largest country in
In 1815,
In 1944, the
In 1969,
In 2008,
During the Middle Ages,
During the war, General
The Battle of
The treaty was signed by
The Roman emperor
The king of
The president of
The election was won by
The Supreme Court
The church was built in
The museum holds works by
The novel was written by
The main character of the story,
The poet
The play opens with
The film stars
The film was directed by
The television series
The episode was
The album was recorded by
The song reached number
The composer
The painter
The video game
The team won the
He played for
She was born in
He studied at the University of
She is best known for
His father,
The actress
The philosopher
The Nobel Prize in
The theory was proposed by
The scientist who discovered
The company was founded by
The company's best-known product is
The chief executive of
The brand is owned by
Shares of
The software runs on
The programming language
The website
The species is found in
The disease is caused by
The human heart
The chemical element
The planet
The equation
In mathematics, a
The storm made landfall
The ship was launched in
The highway runs
In Greek mythology,
According to the Bible,
The word comes from
Famous authors such as
Great scientists such as
Large companies such as
Popular films such as
World leaders such as
Famous singers such as
Question: Who
Question: What is the
Question: Which
Q: Where
Q: When did
Once upon a time,
"I don't know,"
Yesterday I
Dear Mr.
To make the sauce,
Step 1:
If you want to
The best way to
A new study
Police said
def main():\\n
import numpy as np\\n
SELECT name FROM
La ville de
Die Stadt
El gobierno de""".splitlines()
)

REQUESTS = (
    "Tell me about a famous book.",
    "Who was the first president of the United States?",
    "What is photosynthesis?",
    "Write a short poem about the sea.",
    "How do I reverse a list in Python?",
    "Name three large companies and their founders.",
    "What should I cook tonight?",
    "Explain what caused the First World War.",
)
