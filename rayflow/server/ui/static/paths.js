// Where Rayflow's pages are. Behind a proxy that is under a prefix, which this file's own address has too.
const prefix = new URL("..", import.meta.url).pathname.slice(0, -1);

export const publicPath = (path) => prefix + path;

export const isOwn = (url) => url.origin === location.origin && `${url.pathname}/`.startsWith(`${prefix}/`);
