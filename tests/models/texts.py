"""Prose on which the published models are compared."""

TEXT = (
    "The ferry left the harbour at seven, as it had on every working day for thirty years. Most of "
    "the passengers were teachers, nurses and builders who lived on the island because the houses "
    "were cheap, and who worked on the mainland because there was nothing else to do. They sat in "
    "the same seats each morning and seldom spoke. In the winter of 1987, however, a storm carried "
    "away the end of the pier, and for eleven weeks nobody could cross at all. The school moved "
    "into the back room of the hotel. The doctor gave her advice over the telephone, and the "
    "baker, who had run out of flour by the second Friday, began to mend bicycles instead. When "
    "the engineers finally arrived, they were surprised to find that a number of people did not "
    'want the pier repaired. "We have got to know one another," an old woman told them, "and I am '
    'not sure that we would ever find the time again." The council listened politely, thanked '
    "everyone for coming, and voted to rebuild it by Easter."
)
