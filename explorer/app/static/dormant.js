// @ts-check
// Takes the place of the page's script while no view shows it, since a notebook may save every widget's script.

/** @param {{ model: { get(name: string): string, widget_manager: { get_model(id: string): Promise<import("./types").Channel> } } }} view */
async function render({ model }) {
  const channel = await model.widget_manager.get_model(model.get("channel_id"));
  channel.send({ view: "", do: "wake" });
}

export default { render };
