// The gallery. Only one page of cases is in the document at a time, and all text goes in as text nodes.
"use strict";

const PAGE_SIZE = 20;
const byId = (id) => document.getElementById(id);
const { runs, tasks, rubrics } = JSON.parse(byId("shared").textContent);
const cases = [...document.querySelectorAll("script.case")].map((script) => ({
  ...JSON.parse(script.textContent),
  details: script.nextElementSibling,
}));
const baseline = runs.findIndex((run) => run.mean !== null);
let shown = [];
let page = 0;

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.flat().filter(Boolean));
  return node;
}
const styled = (tag, className, ...children) => element(tag, { className }, ...children);

function figure(picture, caption, className = "") {
  let content = picture.error
    ? styled("div", "blank", picture.error)
    : element("img", { src: picture.src, alt: caption || "Generated picture", className: picture.tiny ? "tiny" : "" });
  if (picture.file) content = element("a", { href: picture.file, target: "_blank", title: "Open the full picture" }, content);
  return styled("figure", className, content, caption && element("figcaption", {}, caption));
}

function mark(checkpoint, verdict) {
  const passed = verdict.passes[checkpoint.id];
  const className = `mark ${passed ? "pass" : "fail"} ${checkpoint.hard_id ? "hard" : ""}`;
  return element("span", { className, title: `${checkpoint.id}: ${checkpoint.text}` }, passed ? "✓" : "✗");
}

function verdicts(dimensions, { verdict, dimensions: scores, candidate }) {
  const marks = dimensions.map(({ letter, name, checkpoints }) =>
    element("span", { title: name }, letter, checkpoints.map((checkpoint) => mark(checkpoint, verdict))),
  );
  const list = dimensions.flatMap(({ letter, name, checkpoints }) => [
    letter && styled("div", "dimension", `${letter}. ${name}`, styled("span", "", scores[letter].toFixed(2))),
    ...checkpoints.map((checkpoint) =>
      styled("div", "checkpoint", mark(checkpoint, verdict), checkpoint.text + (checkpoint.hard_id ? " (hard)" : "")),
    ),
  ]);
  return styled(
    "div",
    "verdicts",
    styled("div", "marks", marks),
    verdict.rationale && styled("p", "remark", verdict.rationale),
    candidate && styled("p", "remark", styled("b", "", `Story ${candidate.score}/10 `), candidate.reasoning),
    verdict.flags.length && styled("p", "remark hint", `Flags: ${verdict.flags.join("; ")}`),
    element("details", {}, element("summary", {}, "Every checkpoint"), list),
  );
}

// A run's score minus the baseline's, or null where there is nothing to compare.
function gain(item, run) {
  const [before, after] = [item.runs[baseline]?.score ?? null, item.runs[run].score];
  return run === baseline || before === null || after === null ? null : after - before;
}

function runColumn(item, run, { picture, heat, notes, check, result }, rubric) {
  const [{ score }, change] = [item.runs[run], gain(item, run)];
  const direction = change > 0 ? "gain" : change < 0 ? "loss" : "hint";
  const column = styled(
    "div",
    "result",
    styled(
      "h4",
      "",
      styled("span", "swatch"),
      runs[run].label,
      score !== null && styled("span", "score", score.toFixed(2)),
      change !== null && styled("span", `delta ${direction}`, (change < 0 ? "" : "+") + change.toFixed(2)),
    ),
    figure(picture, "", "picture"),
    check && styled("p", "remark check", check),
    [...notes, result?.error].filter(Boolean).map((text) => styled("p", "remark problem", text)),
    result?.verdict && verdicts(rubrics[rubric], result),
    heat.length && styled("div", "strip heat", heat.map((map, index) => figure(map, `Heat on image ${index + 1}`))),
  );
  column.style.setProperty("--run", runs[run].colour);
  return column;
}

function card(item) {
  const { rubric, references, runs: details } = JSON.parse(item.details.textContent);
  const strip = styled("div", "strip", references.map((reference, index) => figure(reference, `image ${index + 1}`)));
  return styled(
    "article",
    "card panel",
    styled("h3", "", element("span", { className: "task", title: item.task }, tasks[item.task]), styled("span", "id", item.id)),
    styled("p", "prompt", item.prompt),
    styled(
      "div",
      "columns",
      styled("div", "references", styled("h4", "", "References"), strip),
      details.map((each, run) => runColumn(item, run, each, rubric)),
    ),
  );
}

function select() {
  const [task, fault, order, run, search] = ["task", "fault", "order", "run", "search"].map((id) => byId(id).value);
  const chosen = run === "" ? [...runs.keys()] : [Number(run)];
  shown = cases.filter(
    (item) =>
      (!task || item.task === task) &&
      (!fault || chosen.some((index) => item.runs[index].faults.includes(fault))) &&
      `${item.id} ${item.prompt}`.toLowerCase().includes(search.trim().toLowerCase()),
  );
  if (order) {
    // Smallest first, so a gain is negated. Cases with nothing to sort by come last.
    const value = order === "lowest" ? (item, index) => item.runs[index].score : gain;
    const sign = order === "gain" ? -1 : 1;
    const compared = order !== "lowest" && chosen[0] === baseline ? [...runs.keys()] : chosen;
    const rank = (item) =>
      Math.min(1e9, ...compared.map((index) => value(item, index)).filter((x) => x !== null).map((x) => sign * x));
    shown.sort((one, other) => rank(one) - rank(other));
  }
  turnTo(0);
}

function turnTo(number) {
  page = number;
  const [start, stop] = [page * PAGE_SIZE, Math.min((page + 1) * PAGE_SIZE, shown.length)];
  byId("cards").replaceChildren(...shown.slice(start, stop).map(card));
  for (const pager of document.querySelectorAll(".pager")) {
    const [count, previous, next] = pager.children;
    count.textContent = shown.length ? `${start + 1} to ${stop} of ${shown.length}` : "No case matches.";
    [previous.disabled, next.disabled] = [page === 0, stop === shown.length];
    previous.hidden = next.hidden = shown.length <= PAGE_SIZE;
  }
  byId("cards").nextElementSibling.hidden = shown.length <= PAGE_SIZE;
}

byId("controls").addEventListener("input", select);
byId("controls").addEventListener("submit", (event) => event.preventDefault());
for (const button of document.querySelectorAll(".pager button")) {
  button.addEventListener("click", () => {
    turnTo(page + Number(button.dataset.step));
    byId("gallery").scrollIntoView();
  });
}
select();
