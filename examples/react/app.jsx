import { AssistantRuntimeProvider, ComposerPrimitive, MessagePrimitive, ThreadListItemPrimitive, ThreadListPrimitive, ThreadPrimitive } from "@assistant-ui/react";
import { createRoot } from "react-dom/client";
import { Client } from "../../chatsvc/web/static/client.js";
import { useChatsvc } from "./runtime.js";

const url = new URLSearchParams(location.search).get("service") ?? "http://127.0.0.1:8000";

/** A real site would fetch a token for its signed-in user from its own backend. */
async function guestToken() {
  const admit = (token) => new Client({ url, token }).json("POST", "guests");
  const guest = await admit(localStorage.getItem("guest")).catch((error) => (error.status === 401 ? admit() : Promise.reject(error)));
  localStorage.setItem("guest", guest.token);
  return guest.token;
}
const client = new Client({ url, token: guestToken });

function App() {
  const { runtime, error } = useChatsvc(client);
  return (
    <AssistantRuntimeProvider runtime={runtime}>
      <nav>
        <ThreadListPrimitive.New>New thread</ThreadListPrimitive.New>
        <ThreadListPrimitive.Items>
          {() => (
            <ThreadListItemPrimitive.Root>
              <ThreadListItemPrimitive.Trigger>
                <ThreadListItemPrimitive.Title fallback="Untitled" />
              </ThreadListItemPrimitive.Trigger>
            </ThreadListItemPrimitive.Root>
          )}
        </ThreadListPrimitive.Items>
      </nav>
      <main>
        <ThreadPrimitive.Viewport className="messages">
          <ThreadPrimitive.Messages>
            {({ message }) => (
              <MessagePrimitive.Root className={`message ${message.role}`}>
                {message.metadata.custom.author && <b>{message.metadata.custom.author}: </b>}
                <MessagePrimitive.Parts />
              </MessagePrimitive.Root>
            )}
          </ThreadPrimitive.Messages>
        </ThreadPrimitive.Viewport>
        <p role="alert">{error?.message}</p>
        <ComposerPrimitive.Root>
          <ComposerPrimitive.Input aria-label="Message" />
          <ComposerPrimitive.Send>Send</ComposerPrimitive.Send>
          <ComposerPrimitive.Cancel>Stop</ComposerPrimitive.Cancel>
        </ComposerPrimitive.Root>
      </main>
    </AssistantRuntimeProvider>
  );
}

createRoot(document.getElementById("app")).render(<App />);
