// Which cases and runs are shown. The address alone holds that: a control changes it, and everything is drawn from it.
// Only one page of cases is in the document at a time.

const PAGE_SIZE = 20;
const form = byId("controls");
const controls = form.elements;
const cases = [...document.querySelectorAll("script.case")].map((script) => {
  const item = JSON.parse(script.textContent);
  return { ...item, key: `${item.task}/${item.id}`, details: script.nextElementSibling };
});
const baselineOf = new Map(Object.entries(baselines));
let addressAfter = () => ""; // Where a step of the pager leads.
let typing = false; // A search is one step of the history, however many letters it has.

const readAddress = () => new URLSearchParams(location.hash.slice(1));

function address(changes) {
  const entries = Object.entries({ ...Object.fromEntries(readAddress()), ...changes });
  return `#${new URLSearchParams(entries.filter(([, value]) => value))}`.replaceAll("%2F", "/");
}

// Sets a control from the address. A value that this page does not offer counts as none.
function follow(name, fallback = "") {
  const [control, value] = [controls[name], readAddress().get(name) ?? fallback];
  const offered = !control.options || [...control.options].some((option) => option.value === value);
  if (control.value !== value) control.value = offered ? value : fallback;
  return control.value;
}

// As indices, with the baseline first.
function shownRuns() {
  const compared = labels.find((label) => baselineOf.has(label)) ?? labels.at(-1);
  const run = follow("run", controls.run.options[0].value && compared);
  const base = follow("base") || baselineOf.get(run || compared) || labels.find((label) => label !== run) || run;
  return [...new Set([base, ...(run ? [run] : labels)])].map((label) => labels.indexOf(label));
}

function listCases(shown) {
  controls.in.replaceChildren(new Option("Any run", ""), ...shown.map((run) => new Option(titles[run], labels[run])));
  const [task, show, sort, only, search] = ["task", "show", "sort", "in", "search"].map((name) => follow(name));
  const [base, words] = [shown[0], search.trim().toLowerCase()];
  const chosen = only ? [labels.indexOf(only)] : shown;
  const compared = only === labels[base] ? shown : chosen;
  const matches = (item) =>
    show === "changed"
      ? compared.some((run) => [...item.runs[run].answers].some((_, place) => change(item, base, run, place)))
      : chosen.some((run) => item.runs[run].faults.includes(show));
  const list = cases.filter(
    (item) =>
      (!task || item.task === task) && (!show || matches(item)) && `${item.id} ${item.prompt}`.toLowerCase().includes(words),
  );
  if (!sort) return list;
  // Smallest first, so a gain is negated. Cases with nothing to sort by come last.
  const values = (item) =>
    sort === "lowest" ? chosen.map((run) => item.runs[run].score) : compared.map((run) => gain(item, base, run));
  const rank = (item) => Math.min(1e9, ...values(item).filter((x) => x !== null).map((x) => (sort === "gain" ? -x : x)));
  return list.sort((one, other) => rank(one) - rank(other));
}

function pageOfCases(list) {
  const pages = Math.ceil(list.length / PAGE_SIZE);
  const page = Math.max(1, Math.min(pages, parseInt(readAddress().get("page")) || 1));
  const [start, stop] = [(page - 1) * PAGE_SIZE, Math.min(page * PAGE_SIZE, list.length)];
  return {
    items: list.slice(start, stop),
    count: list.length ? `${start + 1} to ${stop} of ${list.length}` : "No case matches.",
    after: (step) => page + step >= 1 && page + step <= pages && address({ page: page + step > 1 && page + step }),
  };
}

function oneCase(list, key) {
  const item = cases.find((each) => each.key === key);
  const place = list.indexOf(item);
  const page = Math.floor(place / PAGE_SIZE) + 1;
  return {
    items: item ? [item] : [],
    count: !item ? `This page has no case ${key}.` : place < 0 ? "This case is outside the filter." : `Case ${place + 1} of ${list.length}`,
    after: (step) => place >= 0 && list[place + step] && address({ case: list[place + step].key }),
    toList: address({ case: "", page: page > 1 && page }),
  };
}

function draw() {
  viewer.close();
  const [shown, key] = [shownRuns(), readAddress().get("case")];
  const list = listCases(shown);
  const { items, count, after, toList } = key ? oneCase(list, key) : pageOfCases(list);
  addressAfter = after;
  byId("cards").replaceChildren(...items.map((item) => card(item, shown, address({ case: item.key, page: "" }))));
  const alone = !after(-1) && !after(1);
  for (const pager of document.querySelectorAll(".pager")) {
    const [text, back, ...buttons] = pager.children;
    text.textContent = count;
    Object.assign(back, { hidden: !toList, href: toList ?? "#" });
    for (const button of buttons) Object.assign(button, { hidden: alone, disabled: !after(Number(button.dataset.step)) });
  }
  byId("bottom-pager").hidden = alone;
}

function go(hash, replace = false) {
  if (hash !== (location.hash || "#")) history[replace ? "replaceState" : "pushState"](null, "", hash);
  typing = false;
  draw();
}

// Keyboards and screen readers go on from the head of the new cases, and not from the foot of the old ones.
function moveToCases(pressed) {
  byId("gallery").scrollIntoView();
  const stays = pressed && byId("top-pager").contains(pressed) && !pressed.disabled;
  (stays ? pressed : byId("top-pager").firstElementChild).focus();
}

form.addEventListener("submit", (event) => event.preventDefault());
form.addEventListener("input", ({ target: { name, value } }) => {
  // Other runs are shown for the same case, while a new filter starts from the top.
  const dropped = name === "run" || name === "base" ? { in: "" } : { case: "", page: "" };
  go(address({ [name]: value, ...dropped }), typing && name === "search");
  typing = name === "search";
});
document.addEventListener("click", (event) => {
  const [button, link] = [event.target.closest(".pager button"), event.target.closest("a[href^='#']")];
  const inNewTab = event.ctrlKey || event.metaKey || event.shiftKey;
  if (!button && (!link || inNewTab)) return;
  event.preventDefault();
  go(button ? addressAfter(Number(button.dataset.step)) : link.getAttribute("href"));
  moveToCases(button);
});
addEventListener("popstate", () => {
  typing = false;
  draw();
});

draw();
// After a reload or Back, the browser restores the place itself.
if (location.hash && performance.getEntriesByType("navigation")[0]?.type === "navigate") byId("gallery").scrollIntoView();
