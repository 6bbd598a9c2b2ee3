"""The model writes its first table in answer to these prompts, so that it holds no user's text."""

import random
from collections.abc import Iterator

_SUBJECTS = """
volcanoes, inflation, a job interview, the Roman Empire, vaccines, a city's water supply, jazz,
electric cars, learning a language, a small bakery, black holes, a court case, football, sleep,
the French Revolution, a wedding, solar power, chess, a hospital, photosynthesis, a local election,
mountain climbing, a mortgage, ocean plastic, a film festival, bees, remote work, the internet,
a trip to Japan, genetics, a school play, trade between countries, a missing dog, climate change,
a police investigation, Greek philosophy, a family dinner, machine learning, the stock market,
a train journey, painting, the Second World War, nutrition, a new phone, friendship, rivers of
Africa, a customer's complaint, quantum physics, a television series, farming, the human brain,
a pop singer, taxes, a storm at sea, the history of the United States, a university, privacy online
"""
_JOBS = """
merges two sorted lists, parses a date, counts the words in a file, calls a REST API with retries,
finds the shortest path in a graph, validates an email address, caches results, reads a CSV file
and sums a column, reverses a linked list, checks whether a number is prime, lists a user's orders,
limits the rate of requests, walks a folder, removes duplicates, searches a binary tree
"""
_CODE = "Python, Python, Python, JavaScript, TypeScript, Java, C++, Go, Rust, SQL, Bash"
_LANGUAGES = "Chinese, Spanish, French, German, Portuguese, Russian, Japanese, Italian"
_TASKS = (
    "Explain {subject} to someone who knows nothing about it.",
    "What are the most important facts about {subject}?",
    "Write a news report about {subject}, with names, places and dates.",
    "Write a short story about {subject} and {other}.",
    "Write an email to a colleague about {subject}.",
    "Give me step-by-step advice on {subject}.",
    "Compare {subject} with {other}. Use a table if it helps.",
    "Who is best known in connection with {subject}, and when and where did they live?",
    "Summarize a recent article on {subject} in one paragraph.",
    "Argue for and against a common opinion about {subject}.",
    "You are an expert on {subject}. Introduce yourself, and talk with me about {other}.",
    "Make up a word problem about {subject} with the numbers {small} and {large}, and solve it.",
    "One item costs ${small}. How many can I buy for ${large}, and what is left? Show your steps.",
    "Solve {small}x + {large} = 0, and check the result.",
    "Write a function in {code} that {job}.",
    "Write tests for a {code} program that {job}, and explain what can go wrong.",
    "Reply in JSON only: five records about {subject}, each with a name, a date and a number.",
    "Write a paragraph in {language} about {subject}, and then translate it into English.",
)


def built_in_prompts() -> Iterator[list[dict[str, str]]]:
    """The same chats come in the same order every time, without end."""
    chance = random.Random(0)

    def pick(words: str) -> str:
        return " ".join(chance.choice(words.split(",")).split())

    while True:
        for task in _TASKS:
            text = task.format(
                subject=pick(_SUBJECTS),
                other=pick(_SUBJECTS),
                job=pick(_JOBS),
                code=pick(_CODE),
                language=pick(_LANGUAGES),
                small=chance.randint(2, 30),
                large=chance.randint(40, 900),
            )
            yield [{"role": "user", "content": text}]
