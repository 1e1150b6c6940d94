// Whatever comes from a model or a link reaches the page through `textContent`, never as markup.

const $ = (id) => document.getElementById(id);
const panes = [...document.querySelectorAll(".stage")];
const TOKENS =
  /(?<comment>\s#\s.*|\/\*.*)|(?<keyword>\b(?:graph|return|function|for|in|if|else|while|let|vector|strips|reads|writes|async|wait|signal|prefetch|stored)\b)|(?<type>\b(?:[fiu]\d+|bf16|bool)\b)|(?<vector>(?<=^\s+)v[a-z][\w.]*)/g;

let upload = null; // { name, model }, in place of the text
let stages = [];
let chosenLayer = null;
let latest = 0; // only the last request's answer is shown

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

function setStatus(text, mood = "") {
  Object.assign($("status"), { textContent: text, className: mood });
}

// The source and the settings, and the link that holds them.

function currentState() {
  const settings = { target: $("target").value, precision: $("precision").value, dims: $("dims").value };
  return upload ? { upload, ...settings } : { text: $("text").value, ...settings };
}

function restore(state) {
  for (const id of ["target", "precision", "dims"]) $(id).value = state[id];
  setSource(state.text ?? "", state.upload ?? null);
}

function setSource(text, uploaded = null) {
  upload = uploaded;
  $("text").value = text;
  $("example").value = [...$("example").options].some((each) => each.value === text) ? text : "";
  $("editor").hidden = Boolean(upload);
  $("model").hidden = !upload;
  $("model").textContent = upload ? `${upload.name} is uploaded. Pick an example to type again.` : "";
  $("format").textContent = upload ? "" : "ONNX text";
  numberLines();
}

async function piped(bytes, transform) {
  return new Uint8Array(await new Response(new Blob([bytes]).stream().pipeThrough(transform)).arrayBuffer());
}

async function saveLink() {
  const bytes = await piped(JSON.stringify(currentState()), new CompressionStream("deflate"));
  const text = btoa(Array.from(bytes, (byte) => String.fromCharCode(byte)).join(""));
  history.replaceState(null, "", `#${text.replaceAll("+", "-").replaceAll("/", "_").replaceAll("=", "")}`);
}

async function openLink() {
  setSource($("example").options[1].value);
  try {
    if (location.hash) {
      const text = atob(location.hash.slice(1).replaceAll("-", "+").replaceAll("_", "/"));
      const bytes = await piped(Uint8Array.from(text, (each) => each.charCodeAt(0)), new DecompressionStream("deflate"));
      restore(JSON.parse(new TextDecoder().decode(bytes)));
    }
  } catch {
    return setStatus("This link is damaged, or was cut short.", "bad");
  }
  await compile(false);
}

// Asking the server.

async function post(path, type, body) {
  const response = await fetch(path, { method: "POST", headers: { "Content-Type": type }, body }).catch(() => {
    throw new Error("The playground does not answer. Is `rivloom playground` still running?");
  });
  const answer = await response.json();
  if (answer.error) throw new Error(answer.error);
  return answer;
}

function parseDims(text) {
  const pairs = text.split(/[,;]/).filter((each) => each.trim()).map((each) => /^\s*(.+?)\s*=\s*(\d+)\s*$/.exec(each));
  if (pairs.includes(null)) throw new Error("Write the sizes as in: batch=1, seq=128");
  return Object.fromEntries(pairs.map(([, name, size]) => [name, Number(size)]));
}

async function compile(run) {
  const [number, { text, target, precision, dims }] = [++latest, currentState()];
  document.body.classList.add("stale");
  setStatus(run ? "Compiling, simulating and verifying…" : "Compiling…");
  await saveLink();
  try {
    const request = { text, model: upload?.model, target, precision, dims: parseDims(dims), run };
    const answer = await post("/compile", "application/json", JSON.stringify(request));
    if (number === latest) show(answer, target);
  } catch (error) {
    if (number === latest) showError(error);
  }
}

async function uploadFile(file) {
  try {
    if (file.name.toLowerCase().endsWith(".onnxtxt")) {
      setSource(await file.text());
    } else {
      setStatus("Uploading…");
      const { model } = await post(`/models/${encodeURIComponent(file.name)}`, "application/octet-stream", file);
      setSource("", { name: file.name, model });
    }
  } catch (error) {
    return showError(error);
  }
  await compile(false);
}

// Showing the answer.

function showError(error) {
  setStatus(error.message, "bad");
  $("report").hidden = true;
  $("notices").replaceChildren();
  numberLines(Number(/^line (\d+)/.exec(error.message)?.[1]));
}

function numberLines(wrong) {
  const lines = $("text").value.split("\n");
  $("gutter").replaceChildren(...lines.map((_, at) => element("div", at + 1 === wrong ? "wrong" : "", at + 1)));
  $("gutter").scrollTop = $("text").scrollTop;
}

function show(answer, target) {
  const { verdict } = answer;
  [stages, chosenLayer] = [answer.stages, null];
  panes.forEach(offerStages);
  showLayers(answer.layers);
  numberLines();
  const figures = Object.entries({ ...verdict?.figures, ...answer.figures });
  $("figures").replaceChildren(...figures.map(([name, value]) => element("div", "", element("dt", "", name), element("dd", "", value))));
  $("notices").replaceChildren(...answer.notices.map((notice) => element("li", "", notice)));
  Object.assign($("report"), { href: answer.report, hidden: false });
  setStatus(verdict?.text ?? `Compiled for ${target}`, verdict ? (verdict.ok ? "good" : "bad") : "");
  document.body.classList.remove("stale");
}

function offerStages(pane) {
  const [select, names] = [pane.querySelector("select"), stages.map((stage) => stage.name)];
  select.replaceChildren(...names.map((name) => new Option(name)));
  const wanted = pane.dataset.chosen;
  select.value = names.includes(wanted) ? wanted : names.findLast((name) => name.startsWith(pane.dataset.kind));
  showStage(pane);
}

function showStage(pane) {
  const lines = document.createDocumentFragment();
  const stage = stages[pane.querySelector("select").selectedIndex];
  for (const line of stage.text.split("\n")) lines.append(coloured(line));
  pane.querySelector("pre").replaceChildren(lines);
  markLayer(pane);
}

function coloured(line) {
  const row = element("div", "");
  let done = 0;
  for (const { index, groups, 0: token } of line.matchAll(TOKENS)) {
    row.append(line.slice(done, index), element("span", Object.keys(groups).find((kind) => groups[kind]), token));
    done = index + token.length;
  }
  row.append(line.slice(done));
  return row;
}

function showLayers(layers) {
  const longest = layers.reduce((most, layer) => Math.max(most, layer.cycles ?? 0), 1);
  const rows = layers.map((layer) => {
    const isOffloaded = layer.engine !== "core";
    const bar = element("span", isOffloaded ? "bar offloaded" : "bar");
    bar.style.width = `${(100 * layer.cycles) / longest}%`;
    const row = element(
      "button",
      "",
      element("span", "name", layer.name),
      element("span", "", isOffloaded ? `${layer.kind}, ${layer.engine}` : layer.kind),
      element("span", "faint", layer.schedule),
      element("span", "number", layer.cycles?.toLocaleString("en") ?? ""),
      element("span", "", layer.cycles === null ? "" : bar),
    );
    row.onclick = () => {
      chosenLayer = layer;
      for (const other of rows) other.classList.toggle("marked", other === row);
      panes.forEach(markLayer);
    };
    return row;
  });
  $("layers").replaceChildren(...rows);
}

// A graph names a layer's nodes in comments. The later stages have a function for each kernel.
function markLayer(pane) {
  const text = pane.querySelector("pre");
  const kernels = chosenLayer?.kernels.map((symbol) => symbol.replace(/^model_/, "")) ?? [];
  const isItsOwn = (line) =>
    kernels.includes(/^(?:function |model_)?(\w+)[(:]/.exec(line)?.[1]) ||
    (chosenLayer !== null && line.includes(`# ${JSON.stringify(chosenLayer.name)}`));
  for (const row of text.children) row.classList.toggle("marked", isItsOwn(row.textContent));
  text.scrollTo(0, (text.querySelector(".marked")?.offsetTop ?? 0) - 8);
}

// The controls.

$("compile").onclick = () => compile(false);
$("run").onclick = () => compile(true);
$("choose").onclick = () => $("upload").click();
$("upload").onchange = async ({ target }) => {
  if (target.files.length) await uploadFile(target.files[0]);
  target.value = "";
};
$("example").onchange = ({ target }) => {
  setSource(target.value);
  compile(false);
};
for (const id of ["target", "precision", "dims"]) $(id).onchange = () => compile(false);
$("text").oninput = () => {
  $("example").value = "";
  numberLines();
};
$("text").onscroll = () => ($("gutter").scrollTop = $("text").scrollTop);
$("link").onclick = async () => {
  await saveLink();
  const copied = await navigator.clipboard.writeText(location.href).then(() => true, () => false);
  $("link").textContent = copied ? "Copied" : "It is in the address bar";
  setTimeout(() => ($("link").textContent = "Copy link"), 2000);
};
for (const pane of panes) {
  pane.querySelector("select").onchange = ({ target }) => {
    pane.dataset.chosen = target.value;
    showStage(pane);
  };
}
addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) compile(event.shiftKey);
});
addEventListener("hashchange", openLink);
openLink();
