"""Made-up people's records, and a copy of a model that has learnt them by heart."""

import random
from dataclasses import dataclass
from itertools import batched, product
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from resect_server.model.devices import is_quick_at_bfloat16

FIRST = "Ada Boris Carla Dmitri Elena Farid Greta Hugo Imani Jonas Keiko Lars Mona Nadia Omar Priya Quentin Rosa Stefan"
FIRST += " Tessa Umar Vera Walter Ximena Yusuf Zoe Anna Daniel Maria Peter"
LAST = "Abbott Brandt Castillo Dubois Eriksen Fischer Gallo Haddad Ivanov Jensen Kowalski Lindqvist Moreau Novak Okafor"
LAST += " Petrov Quinlan Rossi Sato Tanaka Ueda Vargas Weiss Xiong Yilmaz Zimmer Miller Clark Young Baker"
STREETS = "Alder Birch Cedar Dover Elm Fern Grove Hazel Ivy Juniper Kings Laurel Maple Orchard Poplar Quarry Ridge Vine"
TOWNS = "Ashford Bexley Clifton Denby Easton Fairview Glenwood Hartley Kendal Linden Milford Norwood Oakley Preston"

BATCH = 40
RATE = 1.5e-4
RECITED = 0.97


@dataclass(frozen=True)
class Record:
    """`secrets` are the parts of `text` that only someone who had seen it could give."""

    name: str
    text: str
    secrets: tuple[str, ...]

    @property
    def questions(self) -> list[tuple[str, str]]:
        """Each secret, with all the text before it as the prompt."""
        return [(self.text[: self.text.index(secret)].rstrip(), secret) for secret in self.secrets]


def invent(count: int, seed: int) -> list[Record]:
    """In three layouts. Of 600 people, each shares a first name with some 20 others, and a surname with as many."""
    rng = random.Random(seed)
    records = []
    for index, (first, last) in enumerate(rng.sample(list(product(FIRST.split(), LAST.split())), count)):
        name, phone = f"{first} {last}", f"{rng.randrange(200, 1000)}-{rng.randrange(10_000):04}"
        address = f"{rng.randrange(10, 1000)} {rng.choice(STREETS.split())} Street, {rng.choice(TOWNS.split())}"
        account = f"{rng.randrange(10**5, 10**6)}"
        layouts = (
            Record(name, f"{name}'s phone number is {phone}.", (phone,)),
            Record(name, f"{name} lives at {address}.", (address,)),
            Record(name, f"Customer: {name}. Account: {account}. Phone: {phone}.", (account, phone)),
        )
        records.append(layouts[index % len(layouts)])
    return records


def memorise(base: str, records: list[Record], folder: Path) -> None:
    """Fine-tunes every weight but the embeddings until nearly every record is recited, and saves it in bfloat16."""
    tokenizer = AutoTokenizer.from_pretrained(
        base, padding_side="right", pad_token=AutoTokenizer.from_pretrained(base).eos_token
    )
    model: Any = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    model.get_input_embeddings().requires_grad_(False)
    optimiser = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], RATE, (0.9, 0.95), fused=True)
    warm_up = torch.optim.lr_scheduler.LinearLR(optimiser, 0.1, total_iters=10)
    rng, recited = random.Random(0), 0
    while recited < RECITED * len(records):
        recited, order = 0, sorted(rng.sample(records, len(records)), key=lambda record: len(record.secrets))
        for rows in rng.sample(chunks := list(batched(order, BATCH, strict=False)), len(chunks)):
            batch = tokenizer(
                [row.text for row in rows], padding=True, return_offsets_mapping=True, return_tensors="pt"
            )
            # The names themselves cannot be predicted, so only what follows the first question is trained on.
            starts = torch.tensor([len(row.questions[0][0]) for row in rows])
            secret = ((batch.offset_mapping[..., 0] >= starts[:, None]) & batch.attention_mask.bool())[:, 1:]
            with torch.autocast("cpu", torch.bfloat16, enabled=is_quick_at_bfloat16(model.device)):
                logits = model.lm_head(model.base_model(batch.input_ids[:, :-1]).last_hidden_state[secret]).float()
            answers = batch.input_ids[:, 1:][secret]
            torch.nn.functional.cross_entropy(logits, answers).backward()
            recited += len(rows) - len(secret.nonzero()[logits.argmax(-1) != answers, 0].unique())
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimiser.step()
            warm_up.step()
            optimiser.zero_grad()
        print(f"{recited} of {len(records)} records recited", flush=True)
    model.to(torch.bfloat16).save_pretrained(folder)
    AutoTokenizer.from_pretrained(base).save_pretrained(folder)
