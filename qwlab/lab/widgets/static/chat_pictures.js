// The pictures that will go with the next message. The kernel holds them, and the page shows their thumbnails.

// Jupyter drops its connection at a message of 10 MiB, so a large file is scaled down here, to about four megapixels.
async function pictureUrl(file) {
  if (file.size > 6e6) {
    const bitmap = await createImageBitmap(file);
    const scale = Math.min(Math.sqrt(2 ** 22 / (bitmap.width * bitmap.height)), 1);
    const canvas = new OffscreenCanvas(Math.ceil(bitmap.width * scale), Math.ceil(bitmap.height * scale));
    const pen = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
    pen.fillRect(0, 0, canvas.width, canvas.height);
    pen.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
    file = await canvas.convertToBlob({ type: "image/jpeg", quality: 0.92 });
  }
  return new Promise((resolve, reject) =>
    Object.assign(new FileReader(), { onload: (event) => resolve(event.target.result), onerror: reject }).readAsDataURL(file),
  );
}

function pictureTray(model, kernel) {
  const node = el("div", { class: "pictures" });
  const chooser = el("input", { type: "file", accept: "image/*", multiple: true, hidden: true, "aria-label": "Pictures" });
  const button = el("button", { onclick: () => chooser.click(), title: "Or paste or drop one here" }, "Picture");
  let settled = Promise.resolve();

  function add(files) {
    for (const file of files) {
      // What the browser cannot read goes as an empty file, which the kernel refuses in words.
      const url = pictureUrl(file).catch(() => "data:,");
      settled = settled.then(async () => kernel.call({ type: "attach", image: await url }));
    }
  }

  function listen(root) {
    const take = (event, data) => {
      if (!data.types.includes("Files")) return;
      event.preventDefault();
      event.stopPropagation();
      if (event.type !== "dragover") add([...data.files]);
    };
    // Spreadsheets and word processors put a picture of the text beside the text.
    root.onpaste = (event) => event.clipboardData.types.includes("text/rtf") || take(event, event.clipboardData);
    root.ondragover = root.ondrop = (event) => take(event, event.dataTransfer);
  }

  chooser.onchange = () => (add([...chooser.files]), (chooser.value = ""));
  follow(model, ["attached"], () => {
    const remove = (index) => link("×", () => kernel.call({ type: "detach", index }), { "aria-label": "Remove picture" });
    node.replaceChildren(...model.get("attached").map((src, index) => el("span", {}, el("img", { src, alt: "To send" }), remove(index))));
    node.hidden = !node.children.length;
  });
  return { node, buttons: [button, chooser], listen, settled: () => settled };
}
