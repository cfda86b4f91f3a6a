"""One ask being worked off. Each step runs those nodes of its sequences' trees that are likeliest."""

from __future__ import annotations

import itertools
from collections import deque
from heapq import heappop, heappush

from msgspec.structs import replace

from spectre.draft import tuning
from spectre.draft.cache import DraftCache, Sequence
from spectre.draft.engine import Feeds, stand_ins
from spectre.draft.tree import Node, chain_after, tree_after
from spectre.link.protocol import MAX_BRANCHES, MAX_TIMINGS, MAX_TREES, Ask, Reply

# (sequence, parent, node, the node's rank among its parent's guesses, or -1 if it is under test)
_Candidate = tuple[Sequence, Node, Node, int]


class Job:
    """It owes each sequence a trunk of `ask.least` tokens. All else is grown while the ask's seconds last."""

    def __init__(self, cache: DraftCache, ask: Ask, ends: dict[Sequence, int], may_branch: bool) -> None:
        ask = replace(ask, nodes=0) if len(ends) > MAX_TREES else ask  # or the reply might not fit a frame
        self._cache, self._ask, self._least = cache, ask, min(ask.least or ask.depth, ask.depth)
        self._ends = ends  # of each sequence's chain under test
        self._side = {number: (tokens, parents) for number, tokens, parents in ask.branches}
        self.top = tuning.TOP_TOKENS if may_branch and ask.rows else 1
        self._tested: dict[Sequence, list[Node]] = {}  # by column, from the root on
        self._is_planned = False
        self._owed: deque[_Candidate] = deque()
        self._frontier: list[tuple[float, int, _Candidate]] = []  # a heap
        self._serials = itertools.count()
        self._unread: deque[list[tuple[Sequence, Node]]] = deque()  # the rows of each step in flight
        self._to_guess: list[tuple[int, Sequence, Node]] = []  # those of the last, with their places in it
        self._least_chosen = 0.0  # The reach of the last node that a full step took
        self._seconds_left, self._most_rows = ask.seconds, 0
        self._timings: list[tuple[int, int, float]] = []

    @property
    def sequences(self) -> int:
        return len(self._ends)

    @property
    def behind(self) -> list[Sequence]:
        """Those that need several feeds before they draft. Call `replan` after computing them elsewhere."""
        return [sequence for sequence, _, node, _ in self._owed if node.position > sequence.computed]

    def demand(self, step_seconds: float) -> tuple[int, int]:
        """The rows that it needs in the next step, and how many more it could use."""
        if not self._is_planned:
            self._plan()
        # The last step is still running. Its nodes go on from tokens that only the device knows.
        for place, sequence, node in self._to_guess if len(self._owed) < len(self._to_guess) else ():
            if not node.children and (node.reach >= self._least_chosen or node.depth < self._least):
                node.guesses, node.chances = stand_ins(place, self.top), tuning.TYPICAL_CHANCES
                self._offer(sequence, node, 0)
        self._to_guess = []
        if self._timings:
            step_seconds = self._timings[-1][2] / self._timings[-1][1]
        has_time = self._owed or self._seconds_left >= step_seconds * (1 + len(self._unread))
        return len(self._owed), max(self._ask.rows - len(self._owed), 0) if has_time and self._frontier else 0

    def is_done(self, step_seconds: float) -> bool:
        return not self._unread and self.demand(step_seconds) == (0, 0)

    def add_feeds(self, feeds: Feeds, owed: int, more: int) -> int:
        """Appends so many owed feeds, and up to `more` of the likeliest others. Returns their number."""
        rows, positions, tokens, forks = feeds
        first, frontier, branches = len(rows), self._frontier, self._cache.branches
        launched: list[tuple[Sequence, Node]] = []
        most = len(forks) + branches.reserve(len(forks), more) if more and self.top > 1 else 0
        while len(launched) < owed or (frontier and len(launched) < owed + more):
            if len(launched) < owed:
                sequence, parent, node, rank = self._owed.popleft()
            else:
                sequence, parent, node, rank = heappop(frontier)[2]
                if node.token < 0 <= parent.guesses[0]:  # Its parent's real guesses have come since.
                    continue
            row, position = sequence.row, node.position
            if node.cells == ():  # catching up
                sequence.computed = position + 1
            elif not (rank or parent.cells) and position == sequence.computed >= self._ends[sequence]:
                sequence.tokens[position:], sequence.computed, node.cells = [node.token], position + 1, ()
            elif len(forks) < most and len(parent.cells or ()) < tuning.LONGEST_BRANCH:
                node.cells = (*(parent.cells or ()), branches.take(sequence))
                row = branches.rows[len(forks)]
                forks.append((row, sequence.row, position, node.cells))
            else:
                continue
            if rank >= 0:
                parent.children[node.token] = node
                if node.cells or node.depth >= self._least:  # An owed node's sibling is on offer already.
                    self._offer(sequence, parent, rank + 1)
            rows.append(row)
            positions.append(position)
            tokens.append(node.token)
            launched.append((sequence, node))
        if launched:
            self._unread.append(launched)
            self._least_chosen = launched[-1][1].reach if more and len(launched) == owed + more else 0.0
            self._to_guess = [(first + i, *pair) for i, pair in enumerate(launched) if pair[1].reach]
            self._most_rows = max(self._most_rows, len(launched))
        return len(launched)

    def take(self, guesses: list[list[int]], chances: list[list[int]]) -> None:
        """The results of its rows in the oldest step that is in flight."""
        launched = self._unread.popleft()
        if not self._unread:
            self._to_guess = []
        if self._owed and self._owed[-1][2].token < 0:
            early = {node for _, node in launched}
            self._owed = deque(each for each in self._owed if each[2].token >= 0 or each[1] not in early)
        for (sequence, node), tokens, odds in zip(launched, guesses, chances, strict=True):
            stood_in, node.guesses, node.chances = node.guesses, tokens, odds
            if stood_in and node.children:
                self._name_children(sequence, node, stood_in[0])
            if node.cells == () and node.position + 1 == len(sequence.tokens):
                sequence.tokens.append(tokens[0])
            if node.reach:
                self._offer_children(sequence, node)

    def record(self, rows: int, seconds: float) -> None:
        """Any forward uses up its time. `rows` is 0 unless the job was in that step."""
        self._seconds_left -= seconds
        if self._timings and self._timings[-1][0] == rows:
            _, steps, total = self._timings[-1]
            self._timings[-1] = rows, steps + 1, total + seconds
        elif rows and len(self._timings) < MAX_TIMINGS:
            self._timings.append((rows, 1, seconds))

    def replan(self) -> None:
        """With no step in flight. Progress stays in the trees, and any number of calls in a row cost one."""
        self._is_planned = False

    def drop(self, sequence: Sequence) -> None:
        """The sequence is about to change or go."""
        if self._ends.pop(sequence, None) is not None:
            self.replan()

    def superseded(self, shared: bool) -> Reply:
        return Reply(self._ask.round, [], self._timings, superseded=True, shared=shared)

    def reply(self, shared: bool) -> Reply:
        """Each sequence's trunk, and then a draft for each other outcome of its verify that has one."""
        ask, fanout = self._ask, -(-self._most_rows // max(self.sequences, 1)) if self.top > 1 else 1
        reply = Reply(ask.round, [], self._timings, max(fanout, 1), shared=shared, chances=[], parents=[])

        def add(number: int, node: Node, column: int, guess: int | None) -> None:
            start = node if guess is None else node.children.get(guess)
            depth = ask.depth - (guess is not None)
            parts = tree_after(start, depth, ask.nodes, ask.floor) if ask.nodes else chain_after(start, depth)
            tokens, chances, parents = parts
            if guess is not None:
                tokens.insert(0, guess)
                chances.insert(0, node.chances[node.guesses.index(guess)] if guess in node.guesses else 0)
                parents.insert(0, column)
            reply.drafts.append((number, node.position + 1, tokens))
            reply.chances.append(bytes(chances))
            if ask.nodes:
                reply.parents.append(bytes(parents))

        tips = {sequence: end - sequence.committed for sequence, end in self._ends.items()}
        for sequence, column in tips.items():
            tip = self._tested[sequence][column]
            add(sequence.number, tip, column, tip.guesses[0] if ask.ahead else None)
        for sequence, tested in self._tested.items() if ask.ahead and self.top > 1 else ():
            for column, node in enumerate(tested):
                main = node.guesses[0] if column == tips[sequence] else None
                for guess, child in node.children.items():
                    if child.depth and guess != main and len(reply.drafts) < len(tips) + MAX_BRANCHES:
                        add(sequence.number, node, column, guess)
        return reply

    def _plan(self) -> None:
        self._is_planned, self._owed, self._frontier, self._tested = True, deque(), [], {}
        for sequence, trunk in self._cache.replant(self._ends).items():
            root, tip = trunk[0], trunk[-1]
            tested = self._tested[sequence] = trunk[: self._ends[sequence] - root.position]
            for token, column in zip(*self._side.get(sequence.number, ((), ())), strict=False):
                if column >= len(tested):
                    break
                tested.append(tested[column].graft(token))
            self._weigh(sequence, tested)
            if not tip.guesses:  # After a prefill, the last token runs again.
                first = min(sequence.computed, tip.position)
                past = [
                    Node(sequence.tokens[at], at, cells=(), reach=0) for at in range(first, root.position)
                ]
                unrun = past + trunk[max(first - root.position, 0) :]
                self._owed.extend([(sequence, node, node, -1) for node in unrun])

    def _weigh(self, sequence: Sequence, tested: list[Node]) -> None:
        """Goes over the whole tree, offers what could run next, and frees the cells of all that is gone."""
        root, under_test, cells = tested[0], set(tested), []
        root.depth, root.reach, root.within, stack = 0, 1.0, 1.0, [root]
        while stack:
            node = stack.pop()
            for child in list(node.children.values()):
                if child.cells is None and child not in under_test:
                    del node.children[child.token]
                    continue
                self._place(node, child, child in under_test)
                if child.cells:
                    child.cells = (*(node.cells or ()), child.cells[-1])
                    cells.append(child.cells[-1])
                stack.append(child)
            if node.guesses:
                self._offer_children(sequence, node)
        self._cache.branches.keep(sequence, cells)

    def _place(self, parent: Node, node: Node, is_tested: bool = False) -> None:
        node.depth, node.reach = 0 if is_tested else parent.depth + 1, parent.reach * node.chance
        node.within = 1.0 if node.depth <= self._ask.ahead else parent.within * node.chance

    def _name_children(self, sequence: Sequence, node: Node, first_stand_in: int) -> None:
        early, node.children = node.children.values(), {}
        for child in early:
            rank = first_stand_in - child.token
            child.token, child.chance = node.guesses[rank], node.chances[rank] / 255
            node.children[child.token] = child
            self._place(node, child)
            if child.cells == ():
                sequence.tokens[child.position] = child.token

    def _offer_children(self, sequence: Sequence, node: Node) -> None:
        self._offer(sequence, node, 0)
        if not node.depth and self.top > 1:
            for child in node.children.values():
                if child.cells is None and child.position < sequence.capacity:
                    heappush(self._frontier, (-child.reach, next(self._serials), (sequence, node, child, -1)))

    def _offer(self, sequence: Sequence, parent: Node, rank: int) -> None:
        """Its likeliest guess from `rank` on that has not run. The next is offered when that one does."""
        ask, guesses, depth, position = self._ask, parent.guesses, parent.depth + 1, parent.position + 1
        is_outcome = ask.ahead and depth == 1
        ranks = min(self.top, len(guesses)) if is_outcome or ask.nodes else 1
        while rank < ranks and guesses[rank] in parent.children:
            rank += 1
        if rank >= ranks or depth >= ask.depth or position >= sequence.capacity:
            return
        chance = parent.chances[rank] / 255
        reach, within = parent.reach * chance, 1.0 if is_outcome else parent.within * chance
        is_trunk = not (rank or parent.cells) and position == sequence.computed >= self._ends[sequence]
        if (is_owed := is_trunk and depth < self._least) or (
            within >= ask.floor and reach >= tuning.LEAST_REACH
        ):
            node = Node(guesses[rank], position, chance, None, (), (), {}, depth, reach, within)
            if is_owed:
                self._owed.append((sequence, parent, node, rank))
                self._offer(sequence, parent, 1)
            else:
                heappush(self._frontier, (-reach, next(self._serials), (sequence, parent, node, rank)))
