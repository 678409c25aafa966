// A proxy may hide the site's address from the server, but not from the browser.
const command = document.getElementById("pull");
const site = new URL(command.dataset.root, location.href).href.replace(/\/$/, "");
const quoted = /^[\w@%+=:,./-]+$/.test(site) ? site : `'${site.replaceAll("'", "%27")}'`;
command.textContent = command.textContent.replace(/--from .* --into/, () => `--from ${quoted} --into`);
