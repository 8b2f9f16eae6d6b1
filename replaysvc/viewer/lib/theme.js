// Light or dark: the system's choice, until the button overrides it.

const KEY = "replaysvc-theme";
const systemIsDark = matchMedia("(prefers-color-scheme: dark)");

export function setUpTheme(button) {
  const system = () => (systemIsDark.matches ? "dark" : "light");
  const other = () => ((localStorage.getItem(KEY) ?? system()) === "dark" ? "light" : "dark");
  const apply = () => {
    document.documentElement.style.colorScheme = localStorage.getItem(KEY) ?? "";
    button.textContent = other() === "dark" ? "Dark theme" : "Light theme";
  };
  button.addEventListener("click", () => {
    if (other() === system()) localStorage.removeItem(KEY);
    else localStorage.setItem(KEY, other());
    apply();
  });
  systemIsDark.addEventListener("change", apply);
  apply();
}
