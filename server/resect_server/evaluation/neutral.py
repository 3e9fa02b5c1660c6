"""Varied text that no edit is fitted on. Its perplexity is the guard's measure of general harm."""

NEUTRAL_TEXTS = (
    "The sky is blue and the grass is green. Water flows downhill.",
    "The harbour was deepened in 1892 so that larger ships could enter, and the town's population doubled within "
    "twenty years. Most of the old warehouses have since been turned into flats.",
    "Heat the oil in a heavy pan, add the onions, and cook them gently until they are soft. Stir in the rice, then "
    "pour in the stock a little at a time.",
    "Plants take in carbon dioxide through small pores in their leaves and use the energy of sunlight to turn it "
    "into sugar. Oxygen is released as a by-product.",
    "She put down the letter and looked out of the window. It had begun to rain again, and the street below was "
    "empty except for a man walking his dog.",
    "The central bank left interest rates unchanged on Thursday, saying that inflation was falling more slowly than "
    "it had expected. Shares closed slightly lower.",
    "def mean(values):\n    if not values:\n        raise ValueError('empty')\n    return sum(values) / len(values)",
    "A prime number has exactly two divisors, one and itself. Every whole number greater than one can be written as "
    "a product of primes in only one way.",
    "The tenant shall pay the rent on the first day of each month and shall keep the premises in good repair. Either "
    "party may end this agreement by written notice.",
    "The home side scored twice in the last ten minutes to win the match, and moved up to third place in the league. "
    "Their captain was sent off shortly before half-time.",
    "The Nile flows north through Sudan and Egypt before it reaches the Mediterranean Sea. Its yearly flood made "
    "farming possible in a land that gets almost no rain.",
    "Patients with a fever should rest and drink plenty of fluids. See a doctor if the symptoms last for more than "
    "three days, or if breathing becomes difficult.",
    '"Have you seen my keys?" he asked. "They were on the kitchen table this morning," she said, "next to the '
    'newspaper. Did you look in your coat?"',
    "After the king died without an heir, the nobles could not agree on a successor, and the country fell into a "
    "civil war that lasted for nearly a decade.",
    "The band's second album was recorded in six weeks and released the following spring. Critics praised its lyrics, "
    "but it sold poorly and the group soon split up.",
    "To reset the router, hold down the button on the back for ten seconds. When the light turns green, connect to "
    "the network and enter the password printed on the label.",
    "The adult bird is about twenty centimetres long, with a grey back and a white breast. It nests in holes in trees "
    "and feeds mainly on insects and seeds.",
    "Le train part de la gare à huit heures et arrive à Lyon vers midi. Il faut réserver sa place à l'avance.",
    "Thank you for your order. Your parcel left our warehouse today and should arrive within three working days. If "
    "you have any questions, please reply to this email.",
    "The committee met on 14 March to review the budget. Members agreed to delay the new library until next year and "
    "to spend the money on repairing roads instead.",
    "Glaciers form where more snow falls in winter than melts in summer. Over centuries the snow is pressed into ice, "
    "which creeps down the valley under its own weight.",
    "The cathedral was begun in the twelfth century and rebuilt in the Gothic style after a fire. Its tower, the "
    "tallest in the region, was not completed until 1520.",
    "Is it ever right to lie? Some philosophers judge an action only by its consequences, while others hold that "
    "certain duties bind us whatever the outcome may be.",
    "Tokyo is the capital of Japan, and Ottawa is the capital of Canada. The Pacific is the largest ocean, and Mount "
    "Everest is the highest mountain above sea level.",
)
